"""Small shell tasks: python examples/coding/tasks.py > tasks.jsonl"""

import json

_CHECKS = {
    "Rename {0}.txt to {0}.md.": "test ! -e {0}.txt && grep -q blue {0}.md",
    "Copy {0}.txt into a new folder named old.": "cmp {0}.txt old/{0}.txt",
    "Add the line green to the end of {0}.txt.": "xargs < {0}.txt | grep -qx 'red blue green'",
    "Sort the lines of {0}.txt into sorted.txt.": "xargs < sorted.txt | grep -qx 'blue red'",
}
TASKS = [
    {
        "prompt": ask.format(name),
        "check": check.format(name),
        "files": {f"{name}.txt": "red\nblue\n"},
    }
    for name in ("notes", "report", "draft", "todo")
    for ask, check in _CHECKS.items()
]

if __name__ == "__main__":
    print("\n".join(map(json.dumps, TASKS)))
