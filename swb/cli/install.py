from swb.verbs.tree import Commands


def add(commands: Commands) -> None:
    pass
