"""A real S3 and a real MLflow server, on loopback."""

import os
import socket
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.nodes import Command, free_port

BIN = Path(sys.executable).parent


@contextmanager
def serving(*command, **env):
    port = free_port()
    server = Command([*command, "--host", "127.0.0.1", "--port", port], os.environ | env)

    def answers():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    try:
        server.until(answers, "it was listening")
        yield f"http://127.0.0.1:{port}", server
    finally:
        server.kill_family()


@pytest.fixture(scope="module")
def s3():
    with serving(BIN / "moto_server") as (endpoint, server), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
            patch.delenv(name)
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
        for name, value in {"AWS_ENDPOINT_URL": endpoint, "no_proxy": "*", **keys}.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3):
    import boto3

    name = uuid.uuid4().hex
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@contextmanager
def serving_mlflow(folder, artifacts):
    stores = [f"--backend-store-uri=sqlite:///{folder}/server.db", f"--artifacts-destination={artifacts}"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    with serving(BIN / "mlflow", "server", "--workers=1", *stores, **quiet) as (uri, _):
        yield uri
