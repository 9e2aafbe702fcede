import pytest

from swb import settings
from swb.catalog import load_settings
from swb.protocol.errors import InvalidArgument


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    config = tmp_path / "config.toml"
    config.write_bytes(b'\xef\xbb\xbfhost = "file"\r\n\r\nSend-Burst = 7\r\nlisten = "off"\r\n')
    environ = {"SWB_STATE_DIR": str(tmp_path), "SWB_HOST": "env", "SWB_SEND_BURST": " 9 "}
    chosen = settings.load(environ, host="flag")
    assert (chosen.host, chosen.send_burst, chosen.listen) == ("flag", 9, "off")
    with pytest.raises(InvalidArgument, match="SWB_SEND_BURST"):
        settings.load({**environ, "SWB_SEND_BURST": "lots"})
    config.write_text("send_brust = 1")
    with pytest.raises(InvalidArgument, match="Closest match: 'send_burst'"):
        settings.load(environ)


def test_a_table_is_known_if_a_feature_declares_it(tmp_path):
    (tmp_path / "config.toml").write_text("[claims]\n[wake]\n[workers.a]\n[ask]")
    assert len(load_settings(state_dir=tmp_path).tables) == 4
    (tmp_path / "config.toml").write_text("[claim]")
    with pytest.raises(InvalidArgument, match=r"no table `\[claim\]`. Closest match: 'claims'"):
        load_settings(state_dir=tmp_path)


def test_a_hostname_in_another_script_gives_a_readable_name(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "時計.local")
    assert settings.load({"SWB_STATE_DIR": str(tmp_path)}).host == "shiji"
