"""Tar shard builders, and a moto S3 server on loopback behind a proxy that drops connections."""

import io
import logging
import os
import socket
import socketserver
import tarfile
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np

from catalog.images.codec import encode_image

HOST, BUCKET_NAME = "127.0.0.1", "photos"
ALLOW_ALL_POLICY = (
    '{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Action":"*","Resource":"*"}]}'
)


def encode_grey_png(grey_level, side=16):
    return encode_image(np.full((side, side, 3), grey_level, np.uint8))


def build_tar(members, mode="w"):
    """Return a tar archive of `members`, which are (name, bytes or text) pairs."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as archive:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def read_grey_levels(source, files=None):
    return {file: int(photo().decode_rgba()[0, 0, 0]) for file, photo in source.iter_photos(files)}


class FlakyProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy that truncates the next `remaining_drops` large responses."""

    daemon_threads, remaining_drops, request_queue_size = True, 0, 64

    def __init__(self, port):
        super().__init__((HOST, 0), None)
        self.port, self.url = port, f"http://{HOST}:{self.server_address[1]}"

    def finish_request(self, client, _):
        def forward_requests():
            with suppress(OSError):
                while data := client.recv(2**16):
                    server.sendall(data)

        with socket.create_connection((HOST, self.port)) as server, suppress(OSError):
            threading.Thread(target=forward_requests, daemon=True).start()
            while data := server.recv(2**16):
                if self.remaining_drops and len(data) > 8000:
                    self.remaining_drops -= 1
                    client.sendall(data[:4000])
                    return client.shutdown(socket.SHUT_RDWR)
                client.sendall(data)


class LocalBucket:
    def __init__(self, proxy, client):
        self.proxy, self.client, self.url = proxy, client, f"s3://{BUCKET_NAME}"

    def put_object(self, key, data):
        """Write directly to moto's backend, which is 100 times faster than an HTTP request."""
        from moto.s3.models import s3_backends

        s3_backends["123456789012"]["aws"].put_object(BUCKET_NAME, key, data)

    def presign_url(self, key):
        return self.client.generate_presigned_url("get_object", {"Bucket": BUCKET_NAME, "Key": key})

    @staticmethod
    def enforce_credentials():
        return mock.patch("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)


@contextmanager
def start_s3_server():
    """Yield a bucket, with the AWS environment variables set to its server and a test user."""
    test_environment = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    test_environment |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    test_environment |= {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "NO_PROXY": HOST,
    }
    other_environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))
    }
    with mock.patch.dict(os.environ, other_environment | test_environment, clear=True):
        import boto3
        from moto.moto_api._internal import moto_api_backend
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        (server := ThreadedMotoServer(HOST, 0, verbose=False)).start()
        with FlakyProxy(server.get_host_and_port()[1]) as proxy:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            os.environ["AWS_ENDPOINT_URL"] = proxy.url
            iam = boto3.Session().client("iam")
            iam.create_user(UserName="team")
            iam.put_user_policy(UserName="team", PolicyName="all", PolicyDocument=ALLOW_ALL_POLICY)
            key = iam.create_access_key(UserName="team")["AccessKey"]
            os.environ["AWS_ACCESS_KEY_ID"] = key["AccessKeyId"]
            os.environ["AWS_SECRET_ACCESS_KEY"] = key["SecretAccessKey"]
            (client := boto3.Session().client("s3")).create_bucket(Bucket=BUCKET_NAME)
            try:
                yield LocalBucket(proxy, client)
            finally:
                proxy.shutdown()
                server.stop()
                moto_api_backend.reset()
