"""Made-up questions in the forms of GPQA and tau2."""

import json
from pathlib import Path

GPQA_HEADER = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3"


def write_gpqa(folder, count):
    rows = [f"What is {n} + 10?,{n + 10},{n + 11},{n + 12},{n + 13}" for n in range(count)]
    (file := Path(folder, "gpqa.csv")).write_text("\n".join([GPQA_HEADER, *rows]))
    return file


def write_tau2(folder):
    """The agent passes by telling the customer the price."""
    wishes = {"domain": "airline", "reason_for_call": "You want a price.", "task_instructions": "Ask once, then stop."}
    task = {
        "id": "price",
        "description": {"purpose": "a price"},
        "user_scenario": {"instructions": wishes},
        "evaluation_criteria": {"actions": [], "communicate_info": ["42"], "nl_assertions": ["It names the price."]},
    }
    (file := Path(folder, "tau2.json")).write_text(json.dumps([task]))
    return file
