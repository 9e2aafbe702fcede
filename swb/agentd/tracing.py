from swb.agentd.server import Agentd


def install(agentd: Agentd) -> None:
    pass
