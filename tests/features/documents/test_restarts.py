"""What a session has read outlasts agentd, on the simulator's hosts."""

from tests.simulator.scripts import play


def test_an_edit_of_a_read_from_before_a_restart_replaces_no_later_edit():
    async def script(sim, host, _):
        await host.call("doc_put", me="a", name="plan", text="draft")
        await host.call("doc_get", me="b", name="plan")
        await host.call("doc_put", me="a", name="plan", text="a's")
        await host.stop(), await host.start()
        assert (await host.call("doc_put", me="b", name="plan", text="b's")).conflict

        await host.call("doc_get", me="a", name="plan")
        await host.stop(), await host.start()
        merged = await host.call("doc_put", me="a", name="plan", text="merged")
        assert not merged.conflict and not merged.warning

    play(script)
