import pytest
from harness import evaluate, python_of

pytestmark = pytest.mark.apart

CREW = """
import time
from crewai import Agent, Crew, Task

expert = Agent(role="{topic} expert\\n", goal="Know.", backstory="Wise.", llm="gpt-4.1-mini")
talk = Task(description="On {topic}", expected_output="?", agent=expert)
crew = Crew(agents=[expert], tasks=[talk])

def solve(task):
    (crew if task["shared"] else crew.copy()).kickoff(inputs=task)
    time.sleep(2)
    return 1
"""


def test_a_shared_crew_fails_loudly_and_copies_keep_the_role_as_written(server, tmp_path):
    (tmp_path / "crew.py").write_text(CREW)
    tasks = [{"topic": topic, "shared": False} for topic in ("tea", "rice")]
    for run, shared in (("copies", False), ("shared", True)):
        stored = evaluate(
            f"{tmp_path / 'crew.py'}:solve",
            server,
            tmp_path / run,
            [task | {"shared": shared} for task in tasks],
            python=python_of("crewai"),
            attempts=1,
        )
        errors = [rollout.error for rollout in stored.rollouts if rollout.error]
        assert ["two rollouts are using one Crew" in error for error in errors] == [True] * shared
        assert {triplet.agent for triplet in stored.triplets} == {"{topic} expert"}
