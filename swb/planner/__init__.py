"""`swb ask`: one goal, planned and carried out by the mesh's workers.

A run is a task, and each of its model calls is a subtask. `run.Run` folds those into the run's
state, and `orchestrator.Orchestrator` posts the next ones. Programs start at `api`.
"""
