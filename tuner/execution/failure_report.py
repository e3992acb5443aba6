"""A trial's exception, as a one-line reason and as the frames for the terminal."""

import traceback
from pathlib import Path

from tuner.config import plugins
from tuner.config.recipe import Recipe
from tuner.errors import Unfinished
from tuner.redaction import format_one_line

MAX_REASON_LENGTH = 1000


def format_reason(error: Exception, recipe: Recipe) -> str:
    """Ends with the innermost line of the user's code, if the error passed through any."""
    if isinstance(error, Unfinished):
        return format_one_line(error, MAX_REASON_LENGTH)
    reason = format_one_line(f"{type(error).__name__}: {error}", MAX_REASON_LENGTH)
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if _is_user_frame(frame, recipe)]
    if not user_frames:
        return reason
    return f"{reason} ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})"


def format_frames(error: Exception, recipe: Recipe) -> str:
    """Omits the error's message, so that trials which fail at one line give one text."""
    frames = traceback.extract_tb(error.__traceback__)
    user_indices = (index for index, frame in enumerate(frames) if _is_user_frame(frame, recipe))
    lines = traceback.format_list(frames[next(user_indices, 0) :])
    header = f"{recipe.objective} raised {type(error).__name__} (most recent call last):\n"
    return (header + "".join(lines)).rstrip()


def _is_user_frame(frame: traceback.FrameSummary, recipe: Recipe) -> bool:
    plugin = plugins.find_plugin(recipe.objective)
    source_names = plugin.sources if plugin else ()
    paths = [Path(path) for path in recipe.code or ()]
    sibling_paths = [path.parent / name for path in paths for name in source_names]
    return Path(frame.filename) in paths + sibling_paths
