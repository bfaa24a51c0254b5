"""lm-eval scores SmolLM2 through /v1/completions as it does through transformers."""

import json

import pytest
from harness import SMOLLM2, download_model, serve

lm_eval = pytest.importorskip("lm_eval")

# The top option has a wide margin, so rounding cannot change an answer. The model gets some wrong.
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "Oslo"]),
    ("Water is made of hydrogen and", ["oxygen", "iron", "sand"]),
    ("One, two, three,", ["four", "nine hundred", "blue"]),
    ("The largest planet in our solar system is", ["Jupiter", "Mars", "Mercury"]),
    ("Roses are red, violets are", ["purple", "blue", "green"]),
    ("Monday, Tuesday,", ["Wednesday", "Friday", "Sunday"]),
]


def make_tasks(directory):
    path = directory / "facts.jsonl"
    path.write_text("\n".join(json.dumps({"q": q, "options": o, "a": o[0]}) for q, o in FACTS))
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "q"}
    shared["dataset_kwargs"] = {"data_files": {"test": str(path)}, "cache_dir": str(directory)}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "options"}
    choose |= {"doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{a}}"}
    write["generation_kwargs"] = {"until": [".", ",", "\n"], "max_gen_toks": 4, "do_sample": False}
    write["metric_list"] = [{"metric": "exact_match"}]
    return [shared | choose, shared | write]


def evaluate(directory, model_type, **arguments):
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        model_type,
        arguments,
        make_tasks(directory),
        task_manager=manager,
        device="cpu",
        bootstrap_iters=0,
    )


def test_scores_equal_those_of_transformers(tmp_path, monkeypatch):
    model = str(download_model(SMOLLM2))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import lm_eval.tasks  # noqa: F401 (it reads those settings when imported)

    expected = evaluate(tmp_path, "hf", pretrained=model, dtype="float32")
    with serve(model) as server:
        url = server.url + "/v1/completions"
        actual = evaluate(tmp_path, "local-completions", base_url=url, model=model)

    def get_answers(run, task):
        return [answer for sample in run["samples"][task] for answer in sample["filtered_resps"]]

    assert get_answers(actual, "write") == get_answers(expected, "write")
    actual_scores, expected_scores = get_answers(actual, "choose"), get_answers(expected, "choose")
    assert [score for score, _ in actual_scores] == pytest.approx(
        [score for score, _ in expected_scores], abs=0.15
    )
    assert [is_greedy for _, is_greedy in actual_scores] == [
        is_greedy for _, is_greedy in expected_scores
    ]
    for task, metric in ("choose", "acc,none"), ("write", "exact_match,none"):
        print(task, actual["results"][task][metric])
        assert 0 < actual["results"][task][metric] == expected["results"][task][metric] < 1
