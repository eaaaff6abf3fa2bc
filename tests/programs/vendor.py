"""An ASGI vendor, for uvicorn. It answers with the length of the body, and checks AWS signatures."""

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


def is_signed(scope, headers):
    """Signs the request as it arrived, and compares."""
    authorization = headers["authorization"]
    names = authorization.split("SignedHeaders=")[1].split(",")[0].split(";")
    url = f"https://{headers['host']}{scope['raw_path'].decode()}?{scope['query_string'].decode()}"
    request = AWSRequest(scope["method"], url, headers={name: headers[name] for name in names})
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials("id", "secret"), "s3", "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return authorization.endswith(signature)


async def app(scope, receive, send):
    length, more = 0, True
    while more:
        message = await receive()
        length, more = length + len(message.get("body", b"")), message.get("more_body")
    headers = {name.decode(): value.decode() for name, value in scope["headers"]}
    status = 403 if "x-amz-date" in headers and not is_signed(scope, headers) else 200
    await send({"type": "http.response.start", "status": status, "headers": [(b"etag", str(length).encode())]})
    await send({"type": "http.response.body", "body": b"" if "x-amz-date" in headers else str(length).encode()})
