"""Results that are not to be used stay off other machines, where nothing could undo them."""

import http.server
import os
import threading

import pytest

from cudatriage.probe.files.advance_copies import changes_by
from tests.rerun.jobs import SHIFTED_LABEL
from tests.support import cudatriage, environment, run_script, write_script


@pytest.mark.parametrize(
    ("line", "uploads"),
    [
        ("aws s3 sync out s3://bucket/run --exclude '*.tmp'", ["aws"]),
        ("aws --profile lab s3 cp out/model.pt $BUCKET/m.pt", ["aws"]),
        ("gsutil -m rm -r gs://bucket/run", ["gsutil"]),
        ("rclone copy out drive:runs; rsync -a out/ me@node7:runs", ["rclone", "rsync"]),
        ("aws s3 sync s3://bucket/data data; gsutil -m cp -r gs://bucket/a gs://bucket/b .", []),
        ("aws --profile lab s3 cp s3://bucket/data data", []),
        ("aws s3 ls s3://bucket; scp -P 22 node7:data.tar .; rsync -a out/ backup/", []),
    ],
)
def test_an_upload_is_told_from_a_download(line, uploads):
    assert changes_by(["sh", "-c", line], "/job", {"BUCKET": "s3://lab"}).uploads == uploads


@pytest.fixture
def aws(tmp_path):
    """Puts a stand-in for that command on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/aws").write_text("#!/bin/sh\necho uploaded\n")
    (tmp_path / "bin/aws").chmod(0o755)
    return {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{environment()['PATH']}"}


def test_a_scan_does_not_start_a_wrapper_that_uploads(tmp_path, aws):
    write_script(tmp_path, SHIFTED_LABEL)
    (tmp_path / "job.sh").write_text("python train.py\naws s3 sync out s3://bucket/run\n")
    done = cudatriage("scan", "--", "bash", "job.sh", cwd=tmp_path, env=aws)
    assert (done.returncode, done.stdout) == (125, "")
    assert "it uploads with aws, which cannot be undone" in done.stderr


def test_a_job_whose_results_are_not_to_be_used_cannot_start_an_upload(tmp_path, aws):
    source = 'import torch, subprocess; subprocess.run("aws s3 cp m.pt s3://b/m.pt".split())'
    done, report = run_script(tmp_path, source, "--keep-going", env=aws)
    assert "uploaded" not in done.stdout
    assert any("an upload cannot be undone" in text for text in report["warnings"])


def run_against_s3(tmp_path, source, *options):
    """Gives the finished process, its report, and the requests that a stand-in for S3 had."""
    requests = []

    class Store(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.command)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = b"data" if self.command == "GET" else b""
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = answer

    client = """
        import io, os, boto3, torch
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=os.environ["STORE"],
            aws_access_key_id="a", aws_secret_access_key="b",
        )"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"STORE": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        done, report = run_script(tmp_path, client + source, *options, env=variables)
        server.shutdown()
    return done, report, requests


def test_s3_is_read_and_never_written(tmp_path):
    source = """
        print(s3.get_object(Bucket="lab", Key="rows")["Body"].read())
        s3.upload_fileobj(io.BytesIO(bytes(20 << 20)), "lab", "model.pt")
        s3.put_object(Bucket="lab", Key="scores", Body=b"1")
        s3.delete_object(Bucket="lab", Key="old.pt")
        print("done")
    """
    done, report, requests = run_against_s3(tmp_path, source, "--keep-going")
    assert (done.stdout, requests) == ("b'data'\ndone\n", ["GET"])
    assert "Writes to S3 were skipped." in report["attempts"][0]["changes"]


def test_a_first_attempt_that_finishes_has_saved_its_results_there(tmp_path):
    source = """
        s3.put_object(Bucket="lab", Key="scores", Body=b"1")
    """
    done, _, requests = run_against_s3(tmp_path, source)
    assert (done.returncode, requests) == (0, ["PUT"])
