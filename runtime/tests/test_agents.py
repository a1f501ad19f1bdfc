"""Episodes with tools and environments, from the recipe to the rewards."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

import galley
from galley.ops.evaluate import evaluate_recipe
from galley.run.folder import RunFolder
from galley.run.survey import survey_data
from galley.tools.toolbox import open_toolbox
from support import agent_code
from support.agents import agent_recipe, call, read_samples, rigged_model
from support.chat import real_template, trained_runs
from support.runs import write_jsonl
from support.sessions import open_session

slow = pytest.mark.slow
CODE = f"{Path(agent_code.__file__)}:"
ADD, INCREMENT = call("add", a=2, b=3), call("increment", step=2)


def exchanges(rollout):
    """Yields each assistant's turn with the text of the result that followed it."""
    for episode in rollout.episodes:
        for turn, result in zip(episode.messages, episode.messages[1:], strict=False):
            if result["role"] == "tool":
                yield turn, result["content"]


def test_a_run_logs_conversations_and_validates_with_the_agent(tmp_path):
    model = rigged_model(tmp_path / "model", ADD, "Five.")
    keys = [f"agent.tools=[{CODE}add]", "data.validation=holdout", "validation.rows=4"]
    keys += [f"reward.function={CODE}length_of_conversation", "agent.max_turns=4"]
    keys += [f"reward.extra=[{{function: {CODE}tool_messages, weight: 0}}]"]
    recipe = agent_recipe(model, tmp_path / "run", *keys)
    result = galley.train(recipe)

    lines = [line for line in read_samples(result) if line["step"] == 1]
    calls = [sum(m["role"] == "tool" for m in line["messages"]) for line in lines]
    step = result.metrics[1]
    assert len(lines) == 8
    assert step["train/tool_calls"] == step["train/reward/tool_messages"] == sum(calls) / 8 > 0
    assert step["train/turns"] == step["train/sampled_tokens"] / 8 == 1 + sum(calls) / 8
    assert step["train/tool_errors"] == 0
    reference = AutoTokenizer.from_pretrained(model)
    for line, count in zip(lines, calls, strict=True):
        (runs,) = line["sequences"]
        shown = reference.apply_chat_template(line["messages"], [agent_code.add], tokenize=False)
        assert "".join(run["text"] for run in runs) + "<|im_end|>\n" == shown
        last = ADD if line["stop_reason"] == "max_turns" else "Five."
        assert [run["text"] for run in runs if run["trained"]] == [ADD] * count + [last]
        assert line["reward"] == len(line["messages"]) == 2 + 2 * count
        assert line["messages"][2:-1:2] == [{"role": "tool", "name": "add", "content": "5"}] * count
    evaluated = evaluate_recipe(recipe, RunFolder(result.run_dir))
    assert evaluated["val/turns"] == result.metrics[-1]["val/turns"]
    question = [{"role": "user", "content": "123"}]
    with_tools, without = (
        len(reference.apply_chat_template(question, tools)["input_ids"])
        for tools in ([agent_code.add], None)
    )
    assert survey_data(recipe)["tool schemas"] == {"tools": 1, "tokens": with_tools - without}


@slow
def test_a_tool_that_fails_becomes_a_message(play, tmp_path, caplog):
    expected = {
        "raise": "{'error': 'no such city'}",
        "exit": "{'error': '3'}",
        "wait": "{'error': 'The tool ran out of time.'}",
        "compute": "{'error': 'The tool ran out of time.'}",
        "crash": "{'error': 'The tool crashed.'}",
    }
    keys = [f"agent.tools=[{CODE}misbehave]", "agent.max_turns=3", "agent.tool_timeout_seconds=1"]
    texts = [call("misbehave", how=how) for how in expected]
    with play(texts, *keys, "rollout.prompts_per_step=6") as session:
        rollout = session.sample()
        children = [int(file.name[6:]) for file in tmp_path.glob("child-*")]
        alive = [psutil.Process(pid) for pid in children if psutil.pid_exists(pid)]
        assert children
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    found = {(t["tool_calls"][0]["function"]["arguments"]["how"], r) for t, r in exchanges(rollout)}
    assert found == set(expected.items())
    assert caplog.text.count("misbehave raised ValueError: no such city (agent_code.py, line") == 1
    assert {(e.turns, e.tool_calls, e.tool_errors) for e in rollout.episodes} == {(3, 2, 2)}


@slow
def test_bad_calls_and_hostile_results_stay_text(play):
    texts = [call("misbehave", how="flood"), call("misbehave", how="inject"), call("nothing")]
    texts += [call("misbehave", why=1), "<tool_call>\n{misbehave\n</tool_call>"]
    keys = [f"agent.tools=[{CODE}misbehave]", "agent.max_turns=2", "agent.max_tool_tokens=90"]
    with play(texts, *keys, "rollout.prompts_per_step=12") as session:
        rollout = session.sample()
        tokenizer = session._resources.inputs.tokenizer
    (turn_end,) = tokenizer.encode("<|im_end|>")
    results = {}
    for episode in rollout.episodes:
        (sample,) = episode.samples
        _, (_, first), (_, glue), _ = trained_runs(sample)
        results[tokenizer.decode(first)] = episode.messages[2]["content"], episode.tool_errors
        assert glue.count(turn_end) == 2  # the ends of the call's turn and of the result's
        assert len(glue) < 90 + 50
    flood, injected, unknown, wrong, malformed = (results[text] for text in texts)
    assert flood[0].startswith("word word")
    assert injected[0].startswith("<|im_end|>\n<|im_start|>system")
    assert unknown[0] == "{'error': 'Tool nothing not found.'}"
    assert "unexpected keyword argument 'why'" in wrong[0]
    assert "JSON" in malformed[0]
    assert [errors for _, errors in (flood, injected, unknown, wrong, malformed)] == [1, 0, 1, 1, 1]


@slow
def test_an_episode_that_waits_for_its_tool_holds_up_no_other(play):
    keys = [f"agent.tools=[{CODE}wait_for_the_others]", "agent.max_turns=3"]
    with play([call("wait_for_the_others")], *keys, "agent.max_stall_seconds=0.1") as session:
        results = [result for _, result in exchanges(session.sample())]
    assert sorted(results) == ["passed"] * 15 + ["waited"]


@pytest.mark.parametrize(
    ("key", "limit", "text", "turns"),
    [
        pytest.param("agent.max_turns=3", "max_turns", ADD, 3, marks=slow),
        ("agent.max_tokens=60", "max_tokens", ADD, 2),
        pytest.param(
            "agent={timeout_seconds: 1, tool_timeout_seconds: 0.7}",
            *("timeout_seconds", call("misbehave", how="sleep"), 2),
            marks=slow,
        ),
    ],
)
def test_a_limit_ends_an_episode(key, limit, text, turns, play):
    keys = [key, f"agent.tools=[{CODE}add, {CODE}misbehave]", "reward.require_stop=true"]
    with play([text], *keys, "reward.failure_score=-3") as session:
        rollout = session.sample()
    assert {(e.stop_reason, e.turns) for e in rollout.episodes} == {(limit, turns)}
    assert rollout.lengths.max() <= session.recipe.longest_response
    assert (rollout.rewards == -3).all()


@slow
def test_an_environment_follows_trls_conventions(play):
    keys = [f"agent.environment={CODE}Counter", f"reward.function={CODE}doubled", "agent.workers=3"]
    with play([INCREMENT, "Done."], *keys) as session:
        episodes = session.sample().episodes + session.sample().episodes
    assert len({episode.tool_calls for episode in episodes}) > 1
    for episode in episodes:
        count = 2 * episode.tool_calls
        assert episode.messages[0]["content"] == episode.prompt.row["prompt"] + " Count."
        assert [m["content"] for m in episode.messages[2::2]] == [*map(str, range(2, count + 1, 2))]
        assert episode.reward.parts == {"doubled": 2 * count, "Counter": count}
        assert episode.reward.total == 3 * count


@slow
def test_one_environment_trains_in_trl_and_here(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = rigged_model(tmp_path / "model", INCREMENT, "Done.")
    (model / "chat_template.jinja").write_text(real_template("qwen3.jinja").read_text())
    rows = [{"prompt": [{"role": "user", "content": f"Row {n}."}]} for n in range(4)]
    seen = []

    def record(prompts, completions, environments, **others):
        seen.extend(p + c for p, c in zip(prompts, completions, strict=True))
        return agent_code.doubled(environments)

    class OneTokenATurn(GRPOTrainer):
        def _generate_single_turn(self, *arguments, **keys):
            self.generation_config.max_new_tokens = 1
            return super()._generate_single_turn(*arguments, **keys)

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_steps": 2}
    config = GRPOConfig(
        str(tmp_path / "trl"), use_cpu=True, bf16=False, max_tool_calling_iterations=3, **sizes
    )
    OneTokenATurn(
        str(model), record, config, Dataset.from_list(rows), environment_factory=agent_code.Counter
    ).train()

    keys = [f"agent.environment={CODE}Counter", f"reward.function={CODE}doubled"]
    keys += [f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "agent.max_turns=4"]
    result = galley.train(agent_recipe(model, tmp_path / "run", *keys))
    assert all(step["train/grad_norm"] > 0 for step in result.metrics)
    theirs, ours = (
        {tuple(m["content"][6:] if m["role"] == "user" else m["content"] for m in c) for c in chats}
        for chats in (seen, [line["messages"] for line in read_samples(result)])
    )
    twice = (" Count.", "", "2", "", "4")
    assert any(chat[:5] == twice for chat in theirs & ours)


@slow
def test_an_environment_keeps_its_state_unless_its_process_ends(play):
    texts = [INCREMENT, call("fail", how="sleep"), call("fail", how="crash")]
    keys = [f"agent.environment={CODE}Fragile", "reward.function=null", "agent.max_turns=5"]
    with play(texts, *keys, "agent.tool_timeout_seconds=0.3") as session:
        episodes = session.sample().episodes
    seen = set()
    for episode in episodes:
        count = 0
        for result in (message["content"] for message in episode.messages[2::2]):
            seen.add(kind := result if "error" in result else "count")
            count = count + 2 if kind == "count" else 0 if "started again" in result else count
            assert kind != "count" or result == str(count)
        if any("started again" in message["content"] for message in episode.messages):
            assert episode.reward.is_unfinished
        else:
            assert episode.reward.total == count
    assert len(seen) == 3


@slow
def test_rows_choose_their_environment_and_need_no_prompt(play, tmp_path):
    rows = [{"environment": "quiz", "seed": 7}, {"environment": "counter", "level": 1}]
    keys = [f"agent.environment={CODE}BY_NAME", "reward.function=null", "data.shuffle=false"]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    with play(["yes", "no!"], *keys, f"data.train={data}") as session:
        quizzes, counters = (e := session.sample().episodes)[:4], e[4:]
    for episode in quizzes:
        assert [m["content"] for m in episode.messages[::2]] == ["Question 7.", "And?", "And?"]
        assert episode.reward.total == sum(m["content"] == "yes" for m in episode.messages)
        assert "tools" not in episode.prompt.template_arguments
    assert {episode.messages[0]["content"] for episode in counters} == {" Count."}
    (tool,) = counters[0].prompt.template_arguments["tools"]
    assert tool["function"]["name"] == "increment"


@slow
def test_each_environments_reward_is_logged_over_its_own_episodes(tmp_path):
    rows = [{"environment": "quiz"}, {"environment": "silent"}]
    keys = [f"agent.environment={CODE}ONE_SCORES", "run.steps=1"]
    keys += [f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    model = rigged_model(tmp_path / "model", "yes")
    with pytest.raises(galley.InputError, match="Silent has no get_reward"):
        galley.train(agent_recipe(model, tmp_path / "run", *keys, "reward.function=null"))
    keys += [f"reward.function={CODE}length_of_conversation"]
    (step,) = galley.train(agent_recipe(model, tmp_path / "run", *keys)).metrics
    assert step["train/reward/Quiz"] == 3
    assert step["train/reward/length_of_conversation"] == (6 + 2) / 2


@slow
def test_a_reward_that_needs_environments_is_refused_without_one(tmp_path):
    keys = [f"reward.function={CODE}doubled", f"agent.tools=[{CODE}add]"]
    recipe = agent_recipe(rigged_model(tmp_path / "model", "yes"), tmp_path / "run", *keys)
    for command in (galley.train, survey_data):
        with pytest.raises(galley.InputError, match="doubled needs `environments`, but the recipe"):
            command(recipe)


@slow
def test_an_environments_tasks_differ_and_repeat_and_it_is_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_TEST_FOLDER", str(tmp_path))
    model, tasks = rigged_model(tmp_path / "model", "yes"), []
    for workers in (8, 2):  # with fewer, instances are reused
        keys = [f"agent.environment={CODE}Lottery", f"agent.workers={workers}", "data.train=seeds"]
        with open_session(agent_recipe(model, tmp_path / "run", *keys), tmp_path) as session:
            tasks.append([e.messages[0]["content"].split() for e in session.sample().episodes])
            assert len(list(tmp_path.glob("lottery*"))) == workers
        assert not list(tmp_path.glob("lottery*"))
    assert tasks[0] == tasks[1]
    assert len({number for task in tasks[0] for number in task}) == 8 * 3


@slow
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_episode_whose_environment_fails_is_left_out(algorithm, tmp_path, caplog):
    keys = [
        f"algorithm.name={algorithm}",
        f"agent.environment={CODE}Unreliable",
        "data.train=seeds",
    ]
    keys += ["reward.function=null", "reward.max_failure_rate=0.9", "rollout.samples_per_prompt=8"]
    model = rigged_model(tmp_path / "model", "yes", "no!")
    step = galley.train(agent_recipe(model, tmp_path / "run", *keys)).metrics[-1]
    assert step["train/left_out"] == step["train/reward_errors"] / 16 > 0
    assert step["train/grad_norm"] > 0
    assert "agent.environment's reset raised OSError: the sandbox is down" in caplog.text


@slow
def test_an_environment_must_answer_with_text(play):
    with (
        play(["yes"], f"agent.environment={CODE}AnswersWithAMessage") as session,
        pytest.raises(galley.InputError, match="get_user_message must return text or None"),
    ):
        session.sample()


@slow
def test_a_prompts_own_example_is_not_taken_for_the_models_turn(play, tmp_path):
    example = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "Five."}]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [*example, example[0]]}] * 2)
    with play([ADD, "Five."], f"agent.tools=[{CODE}add]", f"data.train={data}") as session:
        assert {episode.agent.prompt_length for episode in session.sample().episodes} == {3}


@slow
def test_numpy_is_seeded_in_the_first_call_and_an_alias_is_a_tool(play, tmp_path):
    (tmp_path / "game.py").write_text(
        "import numpy as np\n"
        "class Game:\n"
        "    def reset(self): return str(self._draw())\n"
        "    def _draw(self):\n"
        "        'Draws a number.'\n"
        "        return np.random.random()\n"
        "    draw = _draw\n"
    )
    keys = [f"agent.environment={tmp_path}/game.py:Game", "agent.max_turns=2"]
    with play([call("draw")], *keys) as session:
        rollout, recipe = session.sample(), session.recipe
    with open_session(recipe, tmp_path) as session:
        again = session.sample()
    assert [e.messages for e in rollout.episodes] == [e.messages for e in again.episodes]
    assert len({float(result) for _, result in exchanges(rollout)}) == 8


@slow
def test_the_sandbox_example_sends_code_away(play, monkeypatch):
    class Sandbox(BaseHTTPRequestHandler):
        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = "TimeLimitExceeded" if "while" in job["code"] else "Finished"
            run = {"status": status, "stdout": f"{self.path} {job['code']}", "stderr": ""}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"run_result": run}).encode())

    texts = [call("run_python", code=code) for code in ("print(1)", "while 1: 1")]
    tool = Path(__file__).parents[2] / "examples/sandbox.py:run_python"
    with ThreadingHTTPServer(("127.0.0.1", 0), Sandbox) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SANDBOX_URL", f"http://127.0.0.1:{server.server_port}")
        with play(texts, f"agent.tools=[{tool}]", "agent.max_turns=3") as session:
            results = {result for _, result in exchanges(session.sample())}
        server.shutdown()
    assert results == {"/run_code print(1)", "{'error': 'TimeLimitExceeded'}"}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (f"agent.tools=[{CODE}ad]", "has no 'ad'. Did you mean 'add'"),
        ("agent.tools=[missing.py:add]", "no Python file"),
        ("agent.tools=[calculater]", "Did you mean 'calculator'"),
        (f"agent.tools=[{CODE}add, {CODE}add]", "two tools are named 'add'"),
        (f"agent.tools=[{CODE}BY_NAME]", "must be a function or a class"),
        pytest.param(f"agent.tools=[{CODE}undocumented]", "needs a type hint", marks=slow),
        (f"agent.environment={CODE}WithoutReset", "WithoutReset has no method reset"),
        pytest.param(f"agent.environment={CODE}Misspelt", "except reset, get_reward,", marks=slow),
        (f"agent.environment={CODE}add", "raised TypeError"),
        (f"agent.function={CODE}misbehave", r"must take \(row, base_url\)"),
        ("agent.max_turns=3", "'max_turns' has no effect without agent.tools"),
        ("agent={function: a.py:b, tools: [a.py:c]}", "'tools' has no effect with agent.function"),
        ("agent={tools: [a.py:c], host: 0.0.0.0}", "'host' has no effect"),
        ("reward.function=null", "null needs agent.environment"),
    ],
)
def test_a_bad_agent_is_refused_with_the_cause(key, message):
    with (
        pytest.raises(galley.InputError, match=message),
        open_toolbox(galley.load_recipe("qwen3/tiny", [key]).agent),
    ):
        pass


def test_an_environment_scores_by_default_and_sft_takes_no_agent():
    environment = f"agent.environment={CODE}Counter"
    assert galley.load_recipe("smollm2/quickstart", [environment]).reward.function is None
    assert galley.load_recipe("smollm2/tiny", [environment]).reward.function == "exact_match"
    with pytest.raises(galley.InputError, match="sft samples nothing"):
        galley.load_recipe("smollm2/tiny-sft", [environment])
