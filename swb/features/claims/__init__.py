from swb.node.feature import Feature

FEATURES: list[type[Feature]] = []
