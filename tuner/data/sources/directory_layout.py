"""The split and class of each image in a directory. Nothing is decoded here.

The layouts are SPLIT/CLASS/…, CLASS/SPLIT/… and CLASS/…. OOD sets need no CLASS level.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tuner.data import listing
from tuner.data.formatting import format_names, to_valid_unicode
from tuner.data.sources.split_names import SPLITS_BY_NAME, assign_splits
from tuner.errors import BadInput

# A word of a name such as test1, seg_train or "Training Set".
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS_BY_NAME)}|eval)(set|data)?(?![a-z])", re.I)
IMAGE_DIRECTORY_NAMES = {"images", "image", "imgs", "img"}
MASK_DIRECTORY_NAME = re.compile(r"(.*[-_ ])?(mask|label|annotation|segmentation|gt|truth)s?", re.I)
# A directory with only these files is not a class in an unsupported format.
DOCUMENT_SUFFIXES = (
    *(".bak", ".csv", ".html", ".ipynb", ".json", ".log", ".md", ".pdf", ".py", ".sh", ".tsv"),
    *(".txt", ".xlsx", ".xml", ".yaml", ".yml"),
)
# Tiny-ImageNet labels its flat validation images in this file: a name and a class on each line.
ANNOTATIONS_FILE = "val_annotations.txt"


@dataclass
class Directory:
    """A node of the tree. `images` has all images at any depth, in the order of the listing."""

    path: str
    images: list[str] = field(default_factory=list)
    subdirectories: dict[str, "Directory"] = field(default_factory=dict)

    @property
    def image_subdirectories(self) -> dict[str, "Directory"]:
        return {name: child for name, child in self.subdirectories.items() if child.images}

    @property
    def loose_images(self) -> list[str]:
        """The images that are not in a subdirectory."""
        name_start = len(self.path) + 1
        return [file for file in self.images if file.find(os.sep, name_start) < 0]


@dataclass(frozen=True)
class SplitFiles:
    files: list[str]
    labels: list[str] | None


@dataclass(frozen=True)
class Layout:
    """`splits` is by field of `Dataset`. `left_out` is by path relative to the root."""

    splits: dict[str, SplitFiles]
    left_out: dict[str, str]


def find_layout(root: Path, needs_labels: bool) -> Layout:
    return _LayoutParser(root, needs_labels).parse()


class _LayoutParser:
    def __init__(self, root: Path, needs_labels: bool) -> None:
        self._needs_labels = needs_labels
        self._listing = listing.list_directory(root)
        self._left_out = dict(self._listing.ignored)
        self._root = self._build_tree(str(root))

    def parse(self) -> Layout:
        root = self._root
        if self._listing.errors:
            raise BadInput(next(iter(self._listing.errors.values())))
        if not root.images:
            raise BadInput(f"{root.path} holds no images{self._describe_contents(root)}.")
        if _has_split_directories(root):
            splits = self._parse_split_first(root)
        elif self._needs_labels and _has_splits_in_each_class(root):
            splits = self._parse_class_first(root)
        else:
            if self._needs_labels:
                _check_classes_are_not_splits(root)
            splits = {"train": self._parse_classes(root, is_training=True)}
        return Layout(
            {name: splits[split] for name, split in assign_splits(splits).items()},
            {self._to_relative(path): reason for path, reason in self._left_out.items()},
        )

    def _build_tree(self, root_path: str) -> Directory:
        nodes = {root_path: Directory(root_path)}
        for path in self._listing.directories:
            parent, _, name = path.rpartition(os.sep)
            nodes[path] = nodes[parent].subdirectories[name] = Directory(path)
        mask_paths = {path for node in nodes.values() for path in _find_mask_directories(node)}
        # For each directory, itself and the directories above it; none below a mask directory.
        ancestors = {root_path: [nodes[root_path]]}
        for path in self._listing.directories:
            parent, _, name = path.rpartition(os.sep)
            ancestors[path] = []
            if path in mask_paths:
                del nodes[parent].subdirectories[name]
                self._left_out[path] = "masks or annotations of the images beside it"
            elif ancestors[parent]:
                ancestors[path] = [*ancestors[parent], nodes[path]]
        for file in self._listing.images:
            for node in ancestors[file.rpartition(os.sep)[0]]:
                node.images.append(file)
        return nodes[root_path]

    def _parse_split_first(self, root: Directory) -> dict[str, SplitFiles]:
        directories = self._take_split_directories(root)
        first_split = assign_splits(directories)["train"]
        train = self._parse_classes(directories.pop(first_split), is_training=True)
        splits = {first_split: train}
        for split, directory in directories.items():
            if Path(directory.path, ANNOTATIONS_FILE).is_file():
                splits[split] = self._read_annotations(directory)
            elif self._needs_labels and not _has_labels(directory, set(train.labels or ())):
                self._left_out[directory.path] = "has no class directories, so no labels"
            else:
                splits[split] = self._parse_classes(directory, is_training=False)
        return splits

    def _parse_class_first(self, root: Directory) -> dict[str, SplitFiles]:
        self._check_directories_without_images(root, is_training=True)
        files: dict[str, list[str]] = defaultdict(list)
        labels: dict[str, list[str]] = defaultdict(list)
        for name, class_directory in root.image_subdirectories.items():
            directories = self._take_split_directories(class_directory)
            for split, directory in directories.items():
                images = self._exclude_anomalies(directory, directories["train"])
                files[split] += images
                labels[split] += [_to_label(name)] * len(images)
        return {split: SplitFiles(files[split], labels[split]) for split in files if files[split]}

    def _exclude_anomalies(self, directory: Directory, train: Directory) -> list[str]:
        """MVTec trains on train/good, so of test/ only good/ is in distribution."""
        training_subdirectories = train.image_subdirectories
        if training_subdirectories.keys().isdisjoint(directory.image_subdirectories):
            return directory.images
        images = directory.loose_images
        for name, child in directory.image_subdirectories.items():
            if name in training_subdirectories:
                images += child.images
            else:
                self._left_out[child.path] = "has no counterpart in train, so may be anomalies"
        return images

    def _take_split_directories(self, parent: Directory) -> dict[str, Directory]:
        """Return the subdirectory of each split, and leave out everything else in `parent`."""
        directories: dict[str, Directory] = {}
        for name, child in parent.subdirectories.items():
            split = SPLITS_BY_NAME.get(name.lower())
            if split is None:
                self._left_out[child.path] = "outside train, val and test"
            elif not child.images:
                self._check_directory_without_images(child, is_training=split == "train")
            elif split in directories:
                raise BadInput(
                    f"{directories[split].path} and {name} could each be the {split} split. "
                    "Merge them, or rename one."
                )
            else:
                directories[split] = child
        self._left_out |= dict.fromkeys(parent.loose_images, "outside train, val and test")
        return directories

    def _parse_classes(self, directory: Directory, is_training: bool) -> SplitFiles:
        self._check_directories_without_images(directory, is_training)
        classes = directory.image_subdirectories
        if loose_images := directory.loose_images:
            if self._needs_labels:
                raise BadInput(
                    f"{loose_images[0]} has no label. Put each image in its class's directory."
                )
            return SplitFiles(directory.images, None)
        if self._needs_labels:
            _check_class_directories(classes, is_training)
        labels = []
        for name, child in classes.items():
            labels += [_to_label(name)] * len(child.images)
        return SplitFiles(directory.images, labels)

    def _read_annotations(self, directory: Directory) -> SplitFiles:
        path = Path(directory.path, ANNOTATIONS_FILE)
        try:
            lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        except OSError as error:
            raise BadInput(f"{path} cannot be read ({error.strerror}).") from None
        self._left_out.pop(str(path), None)
        rows = [line.split("\t") for line in lines]
        labels_by_name = {row[0]: row[1] for row in rows if len(row) > 1}
        labels = []
        for file in directory.images:
            label = labels_by_name.get(file.rpartition(os.sep)[2])
            if label is None:
                raise BadInput(f"{path} has no line for {file}. Add one, or remove the image.")
            labels.append(_to_label(label))
        return SplitFiles(directory.images, labels)

    def _check_directories_without_images(self, parent: Directory, is_training: bool) -> None:
        for child in parent.subdirectories.values():
            if not child.images:
                self._check_directory_without_images(child, is_training)

    def _check_directory_without_images(self, directory: Directory, is_training: bool) -> None:
        """Raise `BadInput` if ignoring the directory could lose a class."""
        files = self._list_unsupported_files(directory)
        has_unknown_files = any(not file.lower().endswith(DOCUMENT_SUFFIXES) for file in files)
        is_empty_class = is_training and not files and not self._has_own_output(directory)
        if self._needs_labels and (has_unknown_files or is_empty_class):
            raise BadInput(
                f"{directory.path} holds no images{self._describe_contents(directory)}. If it is a "
                "class, restore its images or convert them to PNG. If not, move it elsewhere."
            )
        self._left_out[directory.path] = "holds no images"

    def _list_ignored(self, directory: Directory, reason: str) -> list[str]:
        prefix = directory.path + os.sep
        ignored = self._listing.ignored
        return [path for path in ignored if path.startswith(prefix) and ignored[path] == reason]

    def _list_unsupported_files(self, directory: Directory) -> list[str]:
        return self._list_ignored(directory, listing.NOT_AN_IMAGE)

    def _has_own_output(self, directory: Directory) -> bool:
        return bool(self._list_ignored(directory, listing.OWN_OUTPUT))

    def _describe_contents(self, directory: Directory) -> str:
        names = [Path(file).name for file in self._list_unsupported_files(directory)]
        return f" in a supported format, only {format_names(names)}" if names else ""

    def _to_relative(self, path: str) -> str:
        return path[len(self._root.path) + 1 :]


def _to_label(name: str) -> str:
    # macOS stores an accent as a separate combining character.
    return unicodedata.normalize("NFC", to_valid_unicode(name))


def _find_mask_directories(parent: Directory) -> list[str]:
    children = parent.subdirectories
    names = set(map(str.lower, children))
    if not (names & IMAGE_DIRECTORY_NAMES or names >= {"train", "test"}):
        return []
    return [child.path for name, child in children.items() if MASK_DIRECTORY_NAME.fullmatch(name)]


def _list_splits(parent: Directory) -> list[str | None]:
    """Return the split of each subdirectory with images, or None where its name is no split's."""
    return [SPLITS_BY_NAME.get(name.lower()) for name in parent.image_subdirectories]


def _has_train_and_held_out(parent: Directory) -> bool:
    splits = _list_splits(parent)
    return "train" in splits and ("test" in splits or "validation" in splits)


def _has_split_directories(parent: Directory) -> bool:
    """A directory named train is not enough: CIFAR-100 has a class of that name."""
    has_only_splits = all(_list_splits(parent)) and not parent.loose_images
    return has_only_splits or _has_train_and_held_out(parent)


def _has_splits_in_each_class(root: Directory) -> bool:
    """A directory whose train split has several classes is a data set or a fold, not a class."""
    classes = root.image_subdirectories.values()
    if len(classes) < 2 or root.loose_images:
        return False
    training_splits = [
        split
        for directory in classes
        for name, split in directory.image_subdirectories.items()
        if SPLITS_BY_NAME.get(name.lower()) == "train"
    ]
    if any(len(split.image_subdirectories) > 1 for split in training_splits):
        return False
    return all(map(_has_train_and_held_out, classes))


def _has_labels(split: Directory, training_labels: set[str]) -> bool:
    """An unlabelled split has only loose images, or one directory such as images/."""
    labels = [_to_label(name) for name in split.image_subdirectories]
    return len(labels) > 1 or not training_labels.isdisjoint(labels)


def _check_classes_are_not_splits(root: Directory) -> None:
    children = root.image_subdirectories
    _check_class_directories(children, is_training=True)
    split_like = [name for name in children if SPLIT_WORD.search(name)]
    subdirectory_counts = Counter(
        name for child in children.values() for name in child.image_subdirectories
    )
    shared_names = {name for name, count in subdirectory_counts.items() if count > 1}
    candidate_splits = [name for name in split_like if len(children[name].image_subdirectories) > 1]
    if len(split_like) > 1 and len(split_like) >= len(children) / 2:
        candidate_splits = split_like
    if not candidate_splits and len(shared_names) > 1:
        candidate_splits = [
            name for name, child in children.items() if shared_names & set(child.subdirectories)
        ]
    if candidate_splits:
        largest = max(
            (children[name] for name in candidate_splits), key=lambda child: len(child.images)
        )
        raise BadInput(
            f"{root.path}: {format_names(list(children))} could be splits or classes. If they are "
            f"splits, rename them to train, val and test, or give {largest.path} as the source. "
            "If they are classes, and every image below them is an example of its class, move "
            "them all into a directory named train."
        )


def _check_class_directories(classes: dict[str, Directory], is_training: bool) -> None:
    if is_training and len(classes) == 1:
        (child,) = classes.values()
        if len(child.image_subdirectories) > 1:
            raise BadInput(
                f"{child.path} would be the only class. If it is the data set, give that path as "
                "the source, or move its contents up one level."
            )
    for child in classes.values():
        if _has_train_and_held_out(child):
            raise BadInput(
                f"{child.path} would be one class, including its test images. If it is the data "
                "set, give that path as the source. Otherwise arrange all images as "
                "SPLIT/CLASS/…, or all as CLASS/SPLIT/… with no directory above the classes."
            )
