"""Object stores and a Hub on the loopback interface, which can spoil any request.

The protocols are written from the services' documentation, as far as the clients use them.
"""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
COMMIT = "c" * 40


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def range(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return wanted and range(int(wanted[1]), int(wanted[2]) + 1)


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def tag_of(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def error(status, code):
    # Real services also repeat parts of the request, with its credentials.
    return Response(status, f"<Error><Code>{code}</Code><Key>dummy-secret</Key></Error>".encode())


def xml(root, inner):
    return Response(body=f"<{root}>{inner}</{root}>".encode())


def content(request, data):
    headers = {"ETag": tag_of(data), "Last-Modified": DATE}
    if not (wanted := request.range):
        return Response(200, data, headers)
    part = data[wanted.start : wanted.stop]
    headers["Content-Range"] = f"bytes {wanted.start}-{wanted.start + len(part) - 1}/{len(data)}"
    return Response(206, part, headers)


class Service:
    """`fault(request)` gives None, a Response, "cut" or "stall"."""

    def __init__(self):
        self.objects = {}
        self.requests = []
        self.fault = lambda request: None
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self._server.service = self
        self._server.handle_error = lambda *_: None
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def put_folder(self, folder, path):
        for file in folder.rglob("*"):
            if file.is_file():
                self.objects[f"{path}/{file.relative_to(folder)}"] = file.read_bytes()

    def below(self, path):
        return {
            name.removeprefix(f"{path}/"): data
            for name, data in self.objects.items()
            if name.startswith(f"{path}/")
        }

    def bytes_sent_of(self, name):
        return sum(len(one.range) for one in self.requests if one.path.endswith(name) and one.range)

    def handle(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self.fault(request)
            return fault, fault if isinstance(fault, Response) else self.answer(request)


class Buckets(Service):
    """One bucket called "bucket", in the XML protocols of S3, GCS and Azure."""

    def __init__(self):
        super().__init__()
        self.uploads = {}

    def answer(self, request):
        path, query = request.path, request.query
        if path.split("/")[1] != "bucket":
            return error(404, "NoSuchBucket")
        if "prefix" in query or "delimiter" in query:
            return self._list(query.get("prefix", ""), is_azure="comp" in query)
        if query.keys() & {"uploads", "uploadId", "comp"}:
            return self._upload(request)
        if request.method == "PUT":
            self.objects[path] = request.body
            return Response(headers={"ETag": tag_of(request.body)})
        if "delete" in query:
            key = re.search(r"<Key>(.*)</Key>", request.body.decode())[1]
            self.objects.pop(f"/bucket/{key}", None)
            return xml("DeleteResult", f"<Deleted><Key>{key}</Key></Deleted>")
        if path not in self.objects:
            return error(404, "NoSuchKey")
        if request.method == "DELETE":
            del self.objects[path]
            return Response(204)
        if request.headers.get("if-match") not in (None, tag_of(self.objects[path])):
            return error(412, "PreconditionFailed")
        return content(request, self.objects[path])

    def _list(self, prefix, is_azure):
        files, folders = "", set()
        for key, data in sorted(self.below("/bucket").items()):
            if not key.startswith(prefix):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash:
                folders.add(escape(f"{prefix}{name}/"))
            elif is_azure:
                files += (
                    f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{DATE}"
                    f"</Last-Modified><Etag>{tag_of(data)[1:-1]}</Etag><Content-Type>a/b"
                    f"</Content-Type><Content-Length>{len(data)}</Content-Length></Properties></Blob>"
                )
            else:
                files += (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size><ETag>{tag_of(data)}"
                    "</ETag><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                )
        if is_azure:
            files += "".join(f"<BlobPrefix><Name>{one}</Name></BlobPrefix>" for one in folders)
            return xml("EnumerationResults", f"<Blobs>{files}</Blobs>")
        files += "".join(
            f"<CommonPrefixes><Prefix>{one}</Prefix></CommonPrefixes>" for one in folders
        )
        return xml("ListBucketResult", files)

    def _upload(self, request):
        path, query = request.path, request.query
        if query.get("comp") == "batch":
            return self._delete_batch(request)
        if "uploads" in query:
            self.uploads[path] = {}
            return xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>")
        if request.method == "DELETE":
            self.uploads.pop(path, None)
            return Response(204)
        if part := query.get("partNumber") or query.get("blockid"):
            self.uploads.setdefault(path, {})[part] = request.body
            return Response(headers={"ETag": tag_of(request.body)})
        order = re.findall(r"<(?:PartNumber|Uncommitted)>([^<]+)<", request.body.decode())
        if path in self.uploads:
            self.objects[path] = b"".join(map(self.uploads.pop(path).get, order))
        tag = tag_of(self.objects[path])
        response = xml("CompleteMultipartUploadResult", f"<ETag>{tag}</ETag>")
        response.headers["ETag"] = tag
        return response

    def _delete_batch(self, request):
        self.objects.pop(unquote(re.search(r"DELETE (\S+?)[? ]", request.body.decode())[1]), None)
        body = (
            "--b\r\nContent-Type: application/http\r\nContent-ID: 0\r\n\r\n"
            "HTTP/1.1 202 Accepted\r\nx-ms-version: 1\r\n\r\n--b--"
        )
        return Response(202, body.encode(), {"Content-Type": "multipart/mixed; boundary=b"})


class Hub(Service):
    """The model org/model, whose files are in `objects` under "/files"."""

    def answer(self, request):
        files = self.below("/files")
        if "/org/model" not in request.path:
            return Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if request.path.endswith(("/revision/main", "/revision/refs/pr/1")):
            return Response(body=json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        if request.path.endswith(f"/tree/{COMMIT}"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in files.items()
            ]
            return Response(body=json.dumps(tree).encode())
        if name := request.path.partition(f"/resolve/{COMMIT}/")[2]:
            return Response(
                302, headers={"Location": f"/cdn/org/model/{name}?Signature=dummy-secret"}
            )
        if name := request.path.partition("/cdn/org/model/")[2]:
            return content(request, files[name])
        return Response(404, headers={"X-Error-Code": "RevisionNotFound"})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query, True).items()}
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(size := int(headers.get("content-length", 0)))
        if len(body) < size:
            return
        request = Request(self.command, unquote(url.path), query, headers, body)
        fault, response = self.server.service.handle(request)
        if fault == "stall":
            time.sleep(1)
        self.close_connection = isinstance(fault, str)
        if self.close_connection and not request.range:
            return
        self.send_response(response.status)
        for name, value in (response.headers | {"Content-Length": len(response.body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body[: -1 if self.close_connection else None])

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


AZURE_KEY = base64.b64encode(b"dummy-secret").decode()
