"""s3.py ENDPOINT [PROXY]: puts an object with boto3, and prints the status and the ETag."""

import sys

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

proxies = {"http": sys.argv[2]} if sys.argv[2:] else None
s3 = boto3.client(
    "s3",
    endpoint_url=sys.argv[1],
    region_name="us-east-1",
    aws_access_key_id="id",
    aws_secret_access_key="secret",
    config=Config(proxies=proxies, s3={"addressing_style": "path"}),
)
try:
    response = s3.put_object(Bucket="claims", Key="2026/a b+é.txt", Body=b"x" * 300_000)
except ClientError as error:
    response = error.response
print(response["ResponseMetadata"]["HTTPStatusCode"], response.get("ETag"))
