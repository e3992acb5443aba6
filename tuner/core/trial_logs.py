"""A trial's printed output and its last traceback, by the names of their MLflow artifacts."""

OUTPUT_FILE = "output.txt"
TRACEBACK_FILE = "traceback.txt"
# Of a longer text, this many characters are kept at each end.
KEPT_CHARACTER_COUNT = 2**15
OMISSION_MARKER = "\n[... output omitted ...]\n"


def append_text(text: str, addition: str) -> str:
    text += addition
    if len(text) <= 2 * KEPT_CHARACTER_COUNT + len(OMISSION_MARKER):
        return text
    return text[:KEPT_CHARACTER_COUNT] + OMISSION_MARKER + text[-KEPT_CHARACTER_COUNT:]


def merge_logs(logs: dict[str, str], new_logs: dict[str, str]) -> dict[str, str]:
    """New output is appended, and a new traceback replaces the previous one."""
    merged = logs | new_logs
    if OUTPUT_FILE in new_logs:
        merged[OUTPUT_FILE] = append_text(logs.get(OUTPUT_FILE, ""), new_logs[OUTPUT_FILE])
    return merged
