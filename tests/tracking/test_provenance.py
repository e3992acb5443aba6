"""The git tags of a new trial."""

import json
import subprocess

from tuner.storage.provenance import GIT_TAGS_VARIABLE, collect_provenance_tags, read_git_tags


def run_git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.org"
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def get_git_tags():
    tags = collect_provenance_tags()
    prefix = "mlflow.source.git."
    assert all(name.startswith((prefix, "version.")) for name in tags)
    return {name.removeprefix(prefix): tags[name] for name in tags if name.startswith(prefix)}


def test_the_tags_have_the_commit_but_no_remote_and_no_diff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert get_git_tags() == {}
    run_git("init", "--initial-branch", "paper")
    assert get_git_tags() == {}

    (tmp_path / "loss.py").write_text("first")
    run_git("add", "loss.py")
    run_git("commit", "--message", "Add a loss")
    run_git("remote", "add", "origin", "https://user:password@example.org/paper.git")
    (tmp_path / "untracked.txt").touch()
    expected = {"commit": run_git("rev-parse", "HEAD"), "branch": "paper", "dirty": "false"}
    assert get_git_tags() == expected

    (tmp_path / "loss.py").write_text("second version")
    assert get_git_tags() == expected | {"dirty": "true"}

    submitted_tags = json.dumps(read_git_tags())
    monkeypatch.setenv("PATH", str(tmp_path))
    assert get_git_tags() == {}

    monkeypatch.setenv(GIT_TAGS_VARIABLE, submitted_tags)
    assert get_git_tags() == expected | {"dirty": "true"}
