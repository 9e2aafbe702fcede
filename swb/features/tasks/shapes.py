"""The requests of the task operations."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from swb.features.sessions import Me
from swb.features.sessions.shapes import Tags
from swb.features.tasks.events import Priority, Status
from swb.features.tasks.grants import MAX_AT_ONCE
from swb.node import Request, WaitSeconds, doc
from swb.protocol.ids import Cursor, Name, Ulid, Who
from swb.protocol.usage import Usage

MAX_IN_GRAPH = 10_000

Reference = Annotated[str, Meta(min_length=1, max_length=64)]
TaskId = Annotated[Reference, doc("A task's id, or its last 6 characters.")]
Documents = Annotated[list[Annotated[str, Meta(max_length=400)]], Meta(max_length=20)]
NoteText = Annotated[str, Meta(max_length=16_384)]
Why = Annotated[NoteText | None, doc("Why, for the task's notes.")]
Home = Annotated[Name | None, doc("The host that gives it out, if this one may be off.")]
Parent = Annotated[Reference | None, doc("The task that this is a part of.")]
Notify = Annotated[bool, doc("Wake you when it ends or fails.")]


class Draft(Request):
    title: Annotated[str, Meta(min_length=1, max_length=500), doc("One line.")]
    description: Annotated[str, doc("All that the taker needs to know.")] = ""
    required_all: Annotated[Tags, doc("The taker needs all of these tags.")] = []
    required_any: Annotated[Tags, doc("And one of these.")] = []
    assigned_to: Annotated[Who | None, doc("Only this session may take it.")] = None
    depends_on: Annotated[
        list[Reference], Meta(max_length=MAX_IN_GRAPH), doc("Tasks whose results it needs.")
    ] = []
    priority: Annotated[Priority, doc("Higher goes first.")] = 0
    parent: Parent = None
    max_attempts: Annotated[
        int, Meta(ge=1, le=100), doc("Requeue it after a failure, up to this many attempts.")
    ] = 1
    documents: Annotated[Documents, doc("Pinned documents to attach.")] = []
    options: Annotated[dict[str, Any], doc("Handed to the taker untouched.")] = {}
    key: Annotated[Reference | None, doc("Its name within a graph.")] = None
    task_id: Annotated[Ulid | None, doc("A ULID of your own, which makes a retry safe.")] = None


class Create(Draft, kw_only=True):
    me: Me
    home: Home = None
    notify: Notify = True


class Graph(Request):
    """What a graph's file holds."""

    tasks: Annotated[
        list[Draft],
        Meta(min_length=1, max_length=MAX_IN_GRAPH),
        doc("`depends_on` and `parent` take a `key` from this list, or a task's id."),
    ]
    home: Home = None
    parent: Parent = None
    notify: Notify = True


class PostGraph(Graph, kw_only=True):
    me: Me


class Take(Request):
    me: Me
    task_id: Annotated[Reference | None, doc("This one, not the next.")] = None
    wait_seconds: Annotated[WaitSeconds, doc("Wait this long for work, up to 55.")] = 0


class Change(Request):
    task_id: TaskId
    status: Annotated[
        Literal["in_progress", "completed", "failed", "pending", "skipped", "cancelled"] | None,
        doc("'pending' gives it back."),
    ] = None
    result: Annotated[str | None, doc("What came of it, up to 1 MiB.")] = None
    note: Annotated[NoteText | None, doc("Progress, or why it failed.")] = None
    summary: Annotated[
        Annotated[str, Meta(max_length=1000)] | None, doc("The result in a few sentences.")
    ] = None
    attempt: Annotated[Reference | None, doc("The attempt that `task_take` gave you.")] = None
    usage: Annotated[list[Usage], Meta(max_length=32), doc("The attempt's total so far.")] = []
    assigned_to: Annotated[
        Annotated[str, Meta(max_length=400)] | None, doc("Its new assignee, or '' for anyone.")
    ] = None
    priority: Annotated[Priority | None, doc("Its new priority.")] = None
    documents: Annotated[Documents, doc("More pinned documents to attach.")] = []


class Update(Change, kw_only=True):
    me: Me


class Batch(Request):
    me: Me
    updates: Annotated[list[Change], Meta(max_length=MAX_AT_ONCE), doc("As `task_update`.")] = []
    take: Annotated[int, Meta(ge=0, le=MAX_AT_ONCE), doc("Then take up to this many.")] = 0
    wait_seconds: Annotated[WaitSeconds, doc("Wait this long for the first, up to 55.")] = 0


class Act(Request):
    me: Me
    task_id: TaskId
    note: Why = None


class Retry(Act):
    redo: Annotated[bool, doc("Even if it completed.")] = False
    options: Annotated[dict[str, Any] | None, doc("In place of its present options.")] = None


class Resume(Request):
    pass


class ListTasks(Request):
    task_id: Annotated[Reference | None, doc("Only this one, in full.")] = None
    status: Annotated[Literal[Status, "open"] | None, doc("Only these.")] = None
    plan: Annotated[Reference | None, doc("Only the graph that this task is in.")] = None
    parent: Annotated[Reference | None, doc("Only this task's subtasks.")] = None
    assigned_to: Annotated[Who | None, doc("Only this session's.")] = None
    created_by: Annotated[Who | None, doc("Only those that this session posted.")] = None
    limit: Annotated[int, Meta(ge=1, le=MAX_IN_GRAPH), doc("The newest this many.")] = 100
    cursor: Annotated[Cursor, doc("For older ones: the last answer's next_cursor.")] = 0
    after: Annotated[Cursor | None, doc("Only changes since the last answer's next_after.")] = None
    wait_seconds: Annotated[WaitSeconds, doc("Wait this long for any to match.")] = 0
    full: Annotated[bool, doc("With options, notes, attempts and whole results.")] = False
    result_chars: Annotated[int, Meta(ge=0, le=16_384), doc("Cut results in a list here.")] = 1000


class Show(Request):
    task_id: TaskId


class Wait(Request):
    task_id: TaskId
    status: Annotated[Status | None, doc("Wait until it leaves this status, not to its end.")] = (
        None
    )
    attempt: Annotated[Reference | None, doc("Or until this attempt is no longer current.")] = None
    wait_seconds: Annotated[float, Meta(ge=0, le=86_400), doc("Wait at most this long.")] = 55
