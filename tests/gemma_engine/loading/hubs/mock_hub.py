"""As much of Hugging Face's API as its client needs in order to download."""

import hashlib

from huggingface_hub.utils import httpx

COMMIT = "a" * 40

CUTS = {
    "cut": httpx.ReadError("reset"),
    "stall": httpx.ReadTimeout("timed out"),
    "ctrl-c": KeyboardInterrupt(),
}


class CutStream(httpx.SyncByteStream):
    def __init__(self, data, error):
        self.data, self.error = data, error

    def __iter__(self):
        yield self.data[: len(self.data) // 2]
        raise self.error


class Hub:
    def __init__(self):
        self.repos, self.gated, self.broken = {}, set(), set()
        self.main, self.older = COMMIT, {}  # the files of other commits
        self.faults = {}  # by file, for its next download: a status, or one of CUTS
        self.requests, self.downloads, self.ranges, self.timeouts = [], [], [], []
        self.online = True

    def __call__(self, request):
        self.requests.append(request.url.path)
        self.timeouts.append(request.extensions["timeout"]["read"])
        if not self.online:
            raise httpx.ConnectError("no route to host")
        owner, name, *rest = request.url.path.removeprefix("/api/models").strip("/").split("/")
        repo, file = f"{owner}/{name}", "/".join(rest[2:])
        if repo not in self.repos:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = rest[1] if rest and rest[1] in self.older else self.main
        files = self.older.get(commit, self.repos[repo])
        if not file:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return httpx.Response(
                200, json={"id": repo, "sha": commit, "siblings": siblings, "gated": repo in self.gated}
            )
        if repo in self.gated:
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if file in self.broken:
            return httpx.Response(400)
        data = files[file]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if wanted := request.headers.get("Range"):
            self.ranges.append(wanted)
            first, last = wanted.removeprefix("bytes=").split("-")
            return httpx.Response(206, content=data[int(first) : int(last or len(data)) + 1], headers=headers)
        if request.method == "GET":
            self.downloads.append(file)
            if (fault := self.faults.pop(file, None)) in CUTS:
                return httpx.Response(200, stream=CutStream(data, CUTS[fault]))
            if fault:
                return httpx.Response(fault)
        return httpx.Response(200, content=data, headers=headers)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
