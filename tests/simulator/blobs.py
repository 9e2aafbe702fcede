"""A file reaches whoever needs it, outlives its sender, and leaves with its last name."""

import asyncio
import shutil
from dataclasses import dataclass
from hashlib import sha256

from swb.features.blobs import Blob, BlobErased, BlobNames, Blobs
from swb.features.mail import Sent
from swb.features.redaction import Redacted
from swb.protocol.attachments import Attachment, among
from swb.protocol.ids import host_of
from tests.simulator.workload import Workload

# Longer than the longest pause between two tries.
PATIENCE_S = 400


@dataclass
class Parcel:
    msg_id: str
    blobs: list[Blob]


def files_on(host):
    """By name. It reads the disk, so the host may be off."""
    return {path.name: path for path in sorted(host.state_dir.glob("blobs/*"))}


def is_whole_on(host, blob):
    path = files_on(host).get(str(blob))
    return bool(path) and sha256(path.read_bytes()).hexdigest() == blob.sha256


class Files(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.contents, self.parcels = {}, []
        self.rotten = set()  # Each a host and a blob.
        self.taken_back = set()  # Blobs that anyone has tried to.

    def actions(self):
        return {
            self.send: 1.5,
            self.send_to_absent: 0.6,
            self.fetch: 0.6,
            self.take_back: 0.6,
            self.lose_files: 0.2,
        }

    def _content(self):
        if self.contents and self.random.random() < 0.2:
            return self.random.choice(list(self.contents.values()))
        return self.random.randbytes(self.random.choice([8, 100, 5000, 150_000]))

    async def _add(self, host, content):
        async def pieces():
            yield content

        blob = await host.run(lambda node: node.feature(Blobs).add(pieces()))
        self.contents[blob] = content
        return blob

    async def send_to_absent(self):
        absent, to = self.sim.any_session()
        await absent.stop()
        await self.attempt(self.send(to))
        await absent.start()

    async def send(self, to=None):
        (host, me), to = self.sim.any_session(), to or self.sim.any_session()[1]
        skipped_ms = self.sim.skipped_ms
        blobs = [await self._add(host, self._content()) for _ in range(self.random.randint(1, 2))]
        if self.random.random() < 0.25:
            self._rot(self.random.choice([host, self.sim.any_host()]))
        artifacts = [Attachment(f"f{n}", b.size, b.sha256).reference for n, b in enumerate(blobs)]
        sent = await host.call("send", from_=me, to=to, body="Files", artifacts=artifacts)
        self.parcels.append(Parcel(sent.msg_id, blobs))

        async def wait_until_safe(node):
            (topic,) = [t for t in node.feature(BlobNames).topics() if sent.msg_id in t] or [""]
            return await node.feature(Blobs).wait_until_copied(topic, 2)

        holders = await host.run(wait_until_safe)
        for other in [each for each in self.sim.hosts if each.id in holders]:
            self.sim.fired["file copied" if other.name in to else "spare copy"] += 1
            for blob in blobs:
                is_excused = self._may_be_lost(other, blob) or self.sim.skipped_ms > skipped_ms
                assert is_excused or is_whole_on(other, blob), f"{other} said it held {blob}"

    def _may_be_lost(self, host, blob):
        return host.restores or (host, blob) in self.rotten or blob in self.taken_back

    async def fetch(self):
        if self.contents:
            host, blob = self.sim.any_host(), self.random.choice(list(self.contents))

            async def read(node):
                return (await node.feature(Blobs).fetch(blob, 2)).read_bytes()

            content = await host.run(read)
            assert content == self.contents[blob] or (host, blob) in self.rotten, "wrong bytes"

    async def take_back(self):
        if self.parcels:
            host, parcel = self.sim.any_host(), self.random.choice(self.parcels)
            self.taken_back.update(parcel.blobs)
            target = parcel.msg_id + self.random.choice(["", "/f0"])
            await host.call("redact", me="operator", id=target, wait_seconds=0)
            self.sim.fired["redacted file"] += 1

    async def lose_files(self):
        """As when a host is restored onto a new disk, since a backup holds no files."""
        host = self.sim.any_host()
        await host.stop()
        if not host.node:  # Else something started it again meanwhile.
            self.rotten |= {(host, blob) for blob in self.contents if str(blob) in files_on(host)}
            shutil.rmtree(host.state_dir / "blobs", ignore_errors=True)
            self.sim.fired["lost files"] += 1
        await host.start()

    def _rot(self, host):
        if paths := list(files_on(host).values()):
            path = self.random.choice(paths)
            self.rotten |= {(host, blob) for blob in self.contents if str(blob) in path.name}
            path.chmod(0o600)
            with path.open("r+b") as file:
                file.write(b"!rotten!"[: path.stat().st_size])
            self.sim.fired["rotten file"] += 1

    # Checks

    def _living(self, host):
        """From the log alone: each message that still has files, with the files."""
        kinds = Sent | Redacted | BlobErased
        topics = {
            event.topic: None
            for event, _ in self.sim.logged
            if isinstance(event, kinds)
            and (not isinstance(event, Sent) or event.envelope.artifacts)
        }
        stored = [event for topic in topics for event, _ in host.node.log.events_of(topic)]
        redacted = {event.of for event in stored if isinstance(event, Redacted)}
        erased = {(event.of, event.sha256) for event in stored if isinstance(event, BlobErased)}
        return [
            (event, Blob(each.sha256, each.size))
            for event in stored
            if isinstance(event, Sent) and event.topic not in redacted
            for each in among(event.envelope.artifacts)
            if (event.topic, each.sha256) not in erased
        ]

    def _unmet(self):
        members = {host.id: host for host in self.sim.members}
        living = {host: self._living(host) for host in members.values()}
        for host in members.values():
            names = host.node.feature(BlobNames)
            if host.node.feature(Blobs).is_erasing():
                yield f"{host} is still erasing"
            for sent, blob in living[host]:
                # Hosts prune at their own times, and one that has pruned a message takes no copy.
                if all((sent, blob) in each for each in living.values()):
                    yield from self._unmet_for(host, sent, blob, members)
            for bundle in [each for topic in names.topics() for each in names.bundles(topic)]:
                is_here = all(str(blob) in files_on(host) for blob in bundle.blobs)
                if is_here != (host.id in bundle.holders):
                    yield f"the log is wrong about whether {host} holds {bundle}"

    def _unmet_for(self, host, sent, blob, members):
        is_author, needed_by = sent.sender.startswith(host.id), set(map(host_of, sent.recipients))
        if is_author and not (self._may_be_lost(host, blob) or is_whole_on(host, blob)):
            yield f"{host} lost {blob}, which it attached"
        bundle = [Blob(each.sha256, each.size) for each in among(sent.envelope.artifacts)]
        if any(b in bundle for _, b in self.rotten) or self.taken_back.intersection(bundle):
            return
        holders = [each for each in members.values() if all(is_whole_on(each, b) for b in bundle)]
        if host.id in needed_by and holders and host not in holders:
            yield f"{host} needs {blob}, and has not fetched it from {holders}"
        if is_author and holders == [host] and needed_by != {host.id} and len(members) > 1:
            yield f"only {host} holds {blob}"

    async def check_healed(self):
        for _ in range(PATIENCE_S // 2):
            if not (unmet := next(self._unmet(), None)):
                break
            await asyncio.sleep(2)
        assert not unmet, unmet
        await self.sim.settle()

    def check_ended(self):
        for host in self.sim.members:
            living = {str(blob): blob for _, blob in self._living(host)}
            for link in host.state_dir.glob("attachments/*/*/*"):
                assert link.stat().st_nlink > 1, f"{host} keeps {link}, whose blob has gone"
            for name in files_on(host):
                blob = living.get(name.removesuffix(".part"))
                assert blob, f"{host} keeps {name}, which nothing names"
                is_sound = "." in name or is_whole_on(host, blob) or (host, blob) in self.rotten
                assert is_sound, f"{host} took bad bytes for {blob}"


WORKLOAD = Files
_FEATURE, _ALONE = "swb/features/blobs/feature.py", ("blobs", "faults")
PLANTED = [
    (
        "a host says that it holds files before it does",
        _FEATURE,
        "        pulls = (",
        "        await self.node.write(lambda: self.node.emit(BundleHeld(*bundle[:2], True)))\n"
        "        pulls = (",
        *_ALONE,
    ),
    (
        "a file's bytes are not checked against its hash",
        "swb/features/blobs/transfers.py",
        "if await pull.draft.finish() != blob:",
        "if not await pull.draft.finish():",
        *_ALONE,
    ),
    (
        "a file outlives a pruned message",
        "swb/features/blobs/names.py",
        'self._unname("topic = ?", topic)',
        "pass",
        *_ALONE,
    ),
    (
        "a file outlives a redacted message",
        "swb/features/mail/files.py",
        " or event.redacted) and host_of",
        ") and host_of",
        *_ALONE,
    ),
    (
        "a file that was redacted by itself stays",
        "swb/features/blobs/names.py",
        'self._note_changed("topic = ? AND sha256 = ?", *row)',
        "pass",
        *_ALONE,
    ),
    (
        "a file's link outlives its blob",
        "swb/features/attachments/folder.py",
        'for path in list(folder.glob("*/*")):',
        "for path in ():",
        *_ALONE,
    ),
    (
        "a file that a crash left unnamed stays",
        _FEATURE,
        "[*expired, *self._strays], {}",
        "expired, {}",
        *_ALONE,
    ),
    (
        "redacting one message deletes another's file",
        _FEATURE,
        "or bool(self.names.topics(blob))",
        "or len(self.names.topics(blob)) > 1",
        *_ALONE,
    ),
    (
        "a restart forgets the files that are still to fetch",
        _FEATURE,
        "self._topics_due = dict.fromkeys(self.names.topics())",
        "pass",
        *_ALONE,
    ),
    (
        "no other member is asked to keep a file",
        _FEATURE,
        "return is_mine_alone and",
        "return False and",
        *_ALONE,
    ),
    (
        "a host that lost a file still says that it holds it",
        _FEATURE,
        "is_here != (me in bundle.holders)\n",
        "is_here > (me in bundle.holders)\n",
        *_ALONE,
    ),
]
