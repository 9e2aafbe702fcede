from tests.generate import ROOT, generated


def test_the_schemas_the_reference_and_the_client_are_current():
    stale = [name for name, text in generated().items() if (ROOT / name).read_text() != text]
    assert not stale, "run `python -m tests.generate`"
