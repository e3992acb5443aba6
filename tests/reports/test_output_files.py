"""`export` and `report` replace only what they wrote, and write each output atomically."""

import dataclasses
import shutil

import pytest
import yaml
from report_helpers import extract_format1_archive, limit_disk_space, read_tree

from tuner.core.watcher import Watcher
from tuner.errors import BadInput, Unfinished
from tuner.reports.artifacts import RUN_TAGS, log_report
from tuner.reports.output import MANIFEST_NAME, write_report_files
from tuner.tracking.reader import read_study
from tuner.tracking.store import Store
from tuner.workflows.export import export_winners

OLD_REPORT = {"index.html": b"old", "tables/a.tex": b"old a", "figures/b.png": b"old b"}
NEW_REPORT = {"index.html": b"new", "tables/a.tex": b"new a", "tables/c.tex": b"new c"}


class MessageRecorder(Watcher):
    def __init__(self):
        self.messages = []

    def on_message(self, message):
        self.messages.append(message)


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format1")
    extract_format1_archive(directory)
    return directory


@pytest.fixture(scope="module")
def study(archive_directory):
    return read_study(Store(archive_directory / "ood-runs"), "format1")


def write_tree(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def read_report(directory):
    files = read_tree(directory)
    del files[MANIFEST_NAME]
    return files


def test_export_records_the_data_fingerprint_and_is_idempotent(study, tmp_path):
    config_path = export_winners(study, tmp_path)["contreg"]
    config = yaml.safe_load(config_path.read_bytes())
    assert config["source_data"] == study.parent_runs["contreg"].tags["data"]
    write_tree(tmp_path, {"contreg/notes.txt": b"mine", "ce_l1.yaml": b"mine: 1"})
    files = read_tree(tmp_path)
    export_winners(study, tmp_path)
    assert read_tree(tmp_path) == files


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("contreg/requirements.txt", b"numpy"),
        ("contreg/MLmodel", b"flavors: {sklearn: {}}"),
        ("contreg/code/contreg.py", b"pass"),
        ("contreg", b"a file"),
        ("contreg.yaml", b"objective: contreg"),
        ("contreg.yaml", b"\xff: ["),
        ("contreg.yaml/notes.txt", b"a directory"),
    ],
)
def test_export_refuses_to_replace_a_users_file(study, tmp_path, name, content):
    write_tree(tmp_path, {name: content})
    with pytest.raises(BadInput, match=f"{name.split('/')[0]}: not written by ood-tuner"):
        export_winners(study, tmp_path)
    assert read_tree(tmp_path) == {name: content}


def test_export_into_a_directory_of_release_0_1_0_reports_its_backups(
    study, archive_directory, tmp_path
):
    directory = shutil.copytree(archive_directory / "configs", tmp_path / "configs")
    write_tree(directory, {"contreg/requirements.txt": b"edited"})
    old_files, watcher = read_tree(directory), MessageRecorder()
    export_winners(study, directory, watcher)

    export_winners(study, tmp_path / "fresh")
    files = read_tree(directory)
    assert read_tree(tmp_path / "fresh").items() <= files.items()
    assert files["contreg.1.bak/requirements.txt"] == b"edited"
    assert files["contreg.yaml.1.bak"] == old_files["contreg.yaml"]
    backup_names = [path.name for path in directory.glob("*.bak")]
    assert sorted(message.split()[-1][:-1] for message in watcher.messages) == sorted(backup_names)


def test_export_refuses_the_directory_of_another_study(study, tmp_path):
    other_config = b"{name: other, objective: contrank, source_run: 0123abcd}"
    write_tree(tmp_path, {"contrank.yaml": other_config})
    with pytest.raises(BadInput, match="exported from the study 'other'"):
        export_winners(study, tmp_path)
    assert read_tree(tmp_path) == {"contrank.yaml": other_config}


def test_export_backs_up_an_objective_that_the_study_no_longer_has(study, tmp_path):
    export_winners(study, tmp_path)
    specs = {"cross_entropy": study.specs["cross_entropy"]}
    export_winners(dataclasses.replace(study, specs=specs), tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"cross_entropy", "cross_entropy.yaml", "contreg.1.bak", "contreg.yaml.1.bak"}


@pytest.mark.parametrize("free_byte_count", [0, 3000, 10_000])
def test_export_on_a_full_disk_changes_nothing(
    study, archive_directory, tmp_path, monkeypatch, free_byte_count
):
    directory = shutil.copytree(archive_directory / "configs", tmp_path / "configs")
    files = read_tree(directory)
    limit_disk_space(monkeypatch, directory, free_byte_count)
    with pytest.raises(Unfinished, match=r"configs: cannot be written \(No space left on device\)"):
        export_winners(study, directory)
    assert read_tree(directory) == files


@pytest.mark.parametrize("name", ["index.html", "tables/c.tex"])
def test_a_first_report_refuses_to_replace_a_users_file(tmp_path, name):
    write_tree(tmp_path, {name: b"mine"})
    with pytest.raises(BadInput, match=f"{name}: not written by ood-tuner"):
        write_report_files(tmp_path, NEW_REPORT, print)
    assert read_tree(tmp_path) == {name: b"mine"}


def test_a_later_report_refuses_to_replace_a_users_file(tmp_path):
    write_report_files(tmp_path, OLD_REPORT, print)
    write_tree(tmp_path, {"tables/c.tex": b"mine"})
    with pytest.raises(BadInput, match="c.tex: not written by ood-tuner"):
        write_report_files(tmp_path, NEW_REPORT, print)
    assert read_report(tmp_path) == OLD_REPORT | {"tables/c.tex": b"mine"}


def test_a_report_backs_up_its_edited_files(tmp_path):
    write_report_files(tmp_path, OLD_REPORT, print)
    write_tree(tmp_path, {"tables/a.tex": b"edited a", "figures/b.png": b"edited b"})
    messages = []
    write_report_files(tmp_path, NEW_REPORT, messages.append)
    backups = {"tables/a.tex.1.bak": b"edited a", "figures/b.png.1.bak": b"edited b"}
    assert read_report(tmp_path) == NEW_REPORT | backups
    assert len(messages) == 2


def test_a_report_replaces_one_of_release_0_1_0_and_nothing_else(tmp_path):
    directory, user_files = tmp_path / "report", {"figures/mine.png": b"mine"}
    manifest = "\n".join([*OLD_REPORT, "../outside.txt"]).encode()
    write_tree(directory, OLD_REPORT | user_files | {MANIFEST_NAME: manifest})
    write_tree(tmp_path, {"outside.txt": b"mine"})
    write_report_files(directory, NEW_REPORT, print)
    assert read_report(directory) == NEW_REPORT | user_files
    assert (tmp_path / "outside.txt").exists()


@pytest.mark.parametrize("free_byte_count", [1, 10, 20])
def test_a_report_on_a_full_disk_leaves_the_previous_one(tmp_path, monkeypatch, free_byte_count):
    write_report_files(tmp_path, OLD_REPORT, print)
    files = read_tree(tmp_path)
    limit_disk_space(monkeypatch, tmp_path, free_byte_count)
    with pytest.raises(Unfinished, match=r"cannot be written \(No space left on device\)"):
        write_report_files(tmp_path, NEW_REPORT, print)
    assert read_tree(tmp_path) == files


def test_mlflow_keeps_the_artifacts_of_the_latest_report_only(study, archive_directory, tmp_path):
    client = study.store.client
    write_tree(tmp_path, OLD_REPORT)
    # Release 0.1.0 deleted an earlier report's run, which left its artifacts.
    deleted_run_id = client.create_run(study.experiment_id, tags=RUN_TAGS).info.run_id
    client.log_artifacts(deleted_run_id, str(tmp_path))
    client.delete_run(deleted_run_id)
    log_report(study, tmp_path, list(OLD_REPORT))
    write_tree(tmp_path, NEW_REPORT)
    log_report(study, tmp_path, list(NEW_REPORT))

    stored = read_tree(archive_directory / "ood-runs/artifacts").values()
    report_contents = [content for content in stored if content.startswith((b"old", b"new"))]
    assert sorted(report_contents) == sorted(NEW_REPORT.values())
    assert len(client.search_runs([study.experiment_id], "tags.role = 'report'")) == 1
