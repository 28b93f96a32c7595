"""The part of Google's JSON API that lanewise uses, with generations, preconditions and faults.

It follows https://cloud.google.com/storage/docs/json_api/v1/objects.
"""

import gzip
import itertools
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
PAGE = 3


class Refusal(Exception):
    pass


@dataclass
class Blob:
    data: bytes
    generation: int
    properties: dict = field(default_factory=dict)


class Storage:
    """`faults[call]` lists what happens to the next calls of that name: a status, "cut" (the
    connection drops in mid-reply), "short" (a whole reply with too few bytes), or a function that
    runs first.
    """

    def __init__(self):
        self.live, self.past, self.uploads = {}, {}, {}
        self.keeps_versions = False
        self.faults, self.calls = {}, Counter()
        self.bytes_sent = self.bytes_received = 0
        self._numbers = itertools.count(1_700_000_000_000_000)

    def put(self, name, data, **properties):
        blob = self.live[name] = Blob(data, next(self._numbers), properties)
        self.past[name, blob.generation] = blob
        return self.resource(name)

    def resource(self, name):
        blob = self.live[name]
        fixed = {"size": str(len(blob.data)), "generation": str(blob.generation)}
        return blob.properties | {"kind": "storage#object", "bucket": BUCKET, "name": name} | fixed

    def find(self, name, generation=None):
        blob = self.live.get(name)
        if generation and (blob is None or blob.generation != int(generation)):
            blob = self.past.get((name, int(generation))) if self.keeps_versions else None
        if blob is None:
            raise Refusal(404)
        return blob

    def require(self, name, query):
        live = self.live[name].generation if name in self.live else 0
        if int(query.get("ifGenerationMatch", live)) != live:
            raise Refusal(412)

    def get(self, request, name):
        self.find(name)
        return self.resource(name)

    def list(self, request):
        prefix, start = request.query.get("prefix", ""), int(request.query.get("pageToken", 0))
        rests = [name[len(prefix) :] for name in self.live if name.startswith(prefix)]
        entries = sorted({"".join(rest.partition("/")[:2]) for rest in rests})
        end = start + int(request.query.get("maxResults", PAGE))
        page = {"nextPageToken": str(end)} if end < len(entries) else {}
        for entry in entries[start:end]:
            if entry.endswith("/"):
                page.setdefault("prefixes", []).append(prefix + entry)
            else:
                page.setdefault("items", []).append(self.resource(prefix + entry))
        return page

    def download(self, request, name):
        blob = self.find(name, request.query.get("generation"))
        data, status = blob.data, 200
        headers = {"x-goog-generation": blob.generation}
        if blob.properties.get("contentEncoding") == "gzip":
            data = gzip.decompress(data)
        elif span := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", "")):
            start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
            end = min(int(span[2]) + 1, len(data)) if span[1] and span[2] else len(data)
            if start >= len(data):
                raise Refusal(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
            data, status = data[start:end], 206
        self.bytes_sent += len(data)
        return status, headers, data

    def delete(self, request, name):
        self.find(name)
        self.require(name, request.query)
        del self.live[name]
        return 204, {}, b""

    def compose(self, request, name):
        self.require(name, request.query)
        body = json.loads(request.body)
        parts = [self.find(x["name"], x.get("generation")).data for x in body["sourceObjects"]]
        return self.put(name, b"".join(parts), **body["destination"])

    def rewrite(self, request, source, target):
        blob = self.find(source)
        return {"done": True, "resource": self.put(target, blob.data, **blob.properties)}

    def insert(self, request):
        if request.query["uploadType"] == "multipart":
            boundary = request.headers["Content-Type"].split('"')[1].encode()
            _, head, media, _ = request.body.split(b"--" + boundary)
            properties, data = json.loads(head.split(b"\n\n")[1]), media.split(b"\n\n", 1)[1][:-1]
            return self._finish(properties, request.query, data)
        number = str(next(self._numbers))
        self.uploads[number] = json.loads(request.body), request.query, bytearray(), []
        return 200, {"Location": f"http://{request.headers['Host']}/session/{number}"}, b""

    def send(self, request, number):
        properties, query, data, result = self.uploads[number]
        if result:
            return result[0]
        start, total = re.fullmatch(
            r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]
        ).groups()
        if total == "*" and len(request.body) % (256 * 1024):
            raise Refusal(400)
        data[int(start or len(data)) :] = request.body
        if total == "*":
            return 308, {"Range": f"bytes=0-{len(data) - 1}"}, b""
        result.append(self._finish(properties, query, bytes(data)))
        return result[0]

    def cancel(self, request, number):
        del self.uploads[number]
        return 499, {}, b""

    def _finish(self, properties, query, data):
        name = properties["name"]
        self.require(name, query)
        self.bytes_received += len(data)
        return self.put(name, data, metadata=properties.get("metadata", {}))


OBJECT = f"/b/{BUCKET}/o/([^/]+)"
ROUTES = {
    "get": f"GET /storage/v1{OBJECT}",
    "list": f"GET /storage/v1/b/{BUCKET}/o",
    "download": f"GET /download/storage/v1{OBJECT}",
    "delete": f"DELETE /storage/v1{OBJECT}",
    "compose": f"POST /storage/v1{OBJECT}/compose",
    "rewrite": f"POST /storage/v1{OBJECT}/rewriteTo{OBJECT}",
    "insert": f"POST /upload/storage/v1/b/{BUCKET}/o",
    "send": r"(?:POST|PUT) /session/(\d+)",
    "cancel": r"DELETE /session/(\d+)",
}


class Handler(BaseHTTPRequestHandler):
    """Its server has a `storage`."""

    def serve(self):
        url, storage, fault = urlsplit(self.path), self.server.storage, None
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            matches = {
                call: re.fullmatch(route, f"{self.command} {url.path}")
                for call, route in ROUTES.items()
            }
            call = next(filter(matches.get, matches), None)
            if call is None:
                raise Refusal(404)
            storage.calls[call] += 1
            fault = (storage.faults.get(call) or [None]).pop(0)
            if isinstance(fault, int):
                raise Refusal(fault)
            if callable(fault):
                fault()
            reply = getattr(storage, call)(self, *map(unquote, matches[call].groups()))
        except Refusal as refusal:
            (status,) = refusal.args
            error = {"code": status, "message": self.responses[status][0]}
            reply = status, {}, json.dumps({"error": error}).encode()
        status, headers, data = (
            (200, {}, json.dumps(reply).encode()) if isinstance(reply, dict) else reply
        )
        data = data[:-1] if fault == "short" else data
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass
