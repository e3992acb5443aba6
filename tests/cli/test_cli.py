"""Exit codes, error messages, and the files that `init` and `score` write."""

import contextlib
import errno
import os
import resource
import socket
import stat

import pytest
from typer.testing import CliRunner

from tuner import api
from tuner.cli.app import app
from tuner.cli.entrypoint import format_os_error
from tuner.cli.score_output import write_scores
from tuner.errors import BadInput, Unfinished

HEADER = "image,class,ood_score,verdict\n"
ROW = {"image": "a.png", "class": "cat", "ood_score": 0.5, "verdict": "id"}
CSV_LINE = "a.png,cat,0.5,id\n"


@contextlib.contextmanager
def limit_file_size(byte_count):
    """A write beyond the limit stores a part and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_invalid_study_gives_one_line_exit_code_2_and_no_store(workspace):
    result = workspace.run("search", workspace.write_study(), "--set", "training.epoch=3", status=2)
    assert len(result.stderr.splitlines()) == 1
    assert "study.yaml: training: unknown key 'epoch'" in result.stderr
    assert not workspace.store.exists()


def test_failed_download_gives_exit_code_2_and_no_store(workspace):
    study_path = workspace.write_study(data={"test_ood": ["svhn"]})
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        workspace.environment = {
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": "",
            "OOD_TUNER_DATA": str(workspace.directory / "cache"),
        }
        result = workspace.run("search", study_path, status=2)
    assert "study.yaml: data.test_ood: could not download svhn" in result.stderr
    assert not workspace.store.exists()


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_full_standard_output_gives_one_line_and_exit_code_1(workspace, unbuffered):
    workspace.environment = {"PYTHONUNBUFFERED": unbuffered}
    redirect = ("sh", "-c", 'exec "$@" > /dev/full', "sh")
    result = workspace.run("status", "--json", status=1, before=redirect)
    (line,) = result.stderr.splitlines()
    assert "No space left on device" in line


def test_os_error_names_the_path_and_the_reason():
    error = OSError(errno.ENOSPC, "No space left on device", "runs/record.db")
    assert format_os_error(error) == "runs/record.db: No space left on device."


def test_init_leaves_no_file_if_the_write_fails(tmp_path):
    api.init(output=tmp_path / "imports" / "study.yaml")
    expected = "new.yaml: cannot be written .File too large"
    with pytest.raises(Unfinished, match=expected), limit_file_size(100):
        api.init(output=tmp_path / "new.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["imports"]


@pytest.mark.parametrize("content", ["name: mine\n", HEADER.replace("\n", ",my_label\n")])
def test_score_refuses_a_foreign_output_file_before_it_loads_the_model(tmp_path, content):
    path = tmp_path / "notes.csv"
    path.write_text(content)
    (tmp_path / "link.csv").symlink_to(path)
    for output_path in path, tmp_path / "link.csv":
        result = CliRunner().invoke(app, ["score", "no-model", "no-images", "-o", str(output_path)])
        assert isinstance(result.exception, BadInput)
        assert f"{output_path}: not written by 'ood-tuner score'" in str(result.exception)
    assert path.read_text() == content


def test_score_replaces_its_own_output_and_keeps_a_different_one_as_a_backup(tmp_path):
    path = tmp_path / "scores.csv"
    path.touch(0o600)
    messages = []
    for rows in [ROW], [ROW], [ROW, ROW]:
        write_scores(rows, path, messages.append)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "scores.csv": HEADER + 2 * CSV_LINE,
        "scores.csv.1.bak": HEADER + CSV_LINE,
    }
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    (message,) = messages
    assert "scores.csv.1.bak" in message


def test_score_keeps_the_previous_output_if_the_write_fails(tmp_path):
    path = tmp_path / "scores.csv"
    write_scores([ROW], path, print)
    expected = "scores.csv: cannot be written .File too large"
    with pytest.raises(Unfinished, match=expected), limit_file_size(100):
        write_scores([ROW] * 50, path, print)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == HEADER + CSV_LINE


def test_score_writes_into_a_named_pipe(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_scores([ROW], path, print)
        assert reader.read() == HEADER + CSV_LINE
    assert path.is_fifo()
