from swb.demo.stage import Stage


def show(stage: Stage) -> None:
    pass
