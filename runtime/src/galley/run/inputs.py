"""Opens and checks what a run reads, before any worker starts: its model, data and code."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from galley.data.audit import audit
from galley.data.encoding import Prompt
from galley.data.epochs import with_steps
from galley.data.prompts import SAMPLED_ROWS, PromptSet, open_prompts
from galley.errors import InputError
from galley.model.locate import model_config, read_config
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.model.trim import trim_model
from galley.plan.adapter import Adapter
from galley.plan.checks import check_recipe
from galley.plan.peft_folder import adapter_of, warn_of_dropout, warn_of_other_base
from galley.recipe import Recipe
from galley.recipe.reward import Reward
from galley.rewards.agent_result import AgentScoring
from galley.rewards.scorer import Scorer
from galley.rewards.scorers import Scorers
from galley.run.checkpoints import saved_checkpoints
from galley.run.fingerprints import check_and_record_inputs, fingerprint_code
from galley.run.folder import TEACHER_FOLDER, RunFolder
from galley.run.python_inputs import PythonInputs
from galley.run.revisions import Pins
from galley.run.starting_adapter import keep_starting_adapter, warn_of_other_starting_adapter
from galley.run.teacher import open_teacher
from galley.tools.toolbox import Toolbox, open_toolbox
from galley.trainer.spec import TrainerSpec


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    """The recipe with `run.steps` worked out, if it gave `run.epochs`."""
    source: SourceModel
    tokenizer: ChatTokenizer
    train: list[PromptSet]
    validation: list[Prompt]
    scorers: Scorers
    toolbox: Toolbox
    adapter: Adapter | None
    teacher: TrainerSpec | None

    @property
    def scorer(self) -> Scorer:
        return self.scorers.training


def open_source(recipe: Recipe, trimmed_folder: Path, *, revealing: bool = False) -> SourceModel:
    model = recipe.model
    if model.trim is None:
        return SourceModel.open(model.path, model.revision)
    if not trimmed_folder.exists():
        seed, division = recipe.run.seed, recipe.division
        trim_model(
            model.path,
            model.trim,
            trimmed_folder,
            revision=model.revision,
            seed=seed,
            division=division,
            revealing=revealing,
        )
    return SourceModel.open(str(trimmed_folder))


def tokenizer_for(source: SourceModel, recipe: Recipe, toolbox: Toolbox) -> ChatTokenizer:
    """Opens the tokenizer, and refuses a chat template that cannot show the agent's tools."""
    tokenizer = ChatTokenizer.open(source, recipe.data, with_tools=recipe.agent.is_set)
    if toolbox.has_tools:
        tokenizer.require_tool_calls()
    return tokenizer


def scorers_for(recipe: Recipe, toolbox: Toolbox, pickled: bytes | None = None) -> Scorers:
    return Scorers(recipe, partial(_scorer, recipe, toolbox, pickled))


def start_scorers(recipe: Recipe, scorers: Scorers) -> None:
    """Loads the rewards, if the algorithm samples, so that a fault in one shows early."""
    for scorer in scorers if recipe.algorithm.needs.rollouts else ():
        scorer.start()


def _scorer(recipe: Recipe, toolbox: Toolbox, pickled: bytes | None, reward: Reward) -> Scorer:
    """Makes a scorer, with the part that the agent's own rewards play in it."""
    has_reward = {each.class_name: each.has_reward for each in toolbox.environments.values()}
    scoring = tuple(name for name, scores in has_reward.items() if scores)
    replaces = bool(recipe.agent.function or (scoring and reward.function is None))
    if replaces and (others := [name for name in has_reward if name not in scoring]):
        raise InputError(
            f"agent.environment: {others[0]} has no get_reward, so nothing would score its "
            "episodes. Give it one, or set reward.function."
        )
    by_agent = AgentScoring(replaces, () if replaces else scoring)
    return Scorer(reward, pickled, by_agent, is_optional=recipe.algorithm.needs.reward_is_optional)


@contextmanager
def open_inputs(
    recipe: Recipe,
    trimmed_folder: Path,
    folder: RunFolder | None = None,
    objects: PythonInputs | None = None,
    *,
    with_training: bool = True,
) -> Iterator[Inputs]:
    """Opens the inputs, the cheapest checks first. With a `folder`, it checks them against it."""
    objects = objects or PythonInputs()
    recipe.data.require_python_tables(objects.tables, with_training=with_training)
    episodes = recipe.max_rows_in_flight * recipe.samples_per_row
    with (
        open_toolbox(recipe.agent, episodes) as toolbox,
        closing(scorers_for(recipe, toolbox, objects.pickled_rewards)) as scorers,
    ):
        start_scorers(recipe, scorers)
        if folder:
            warn_of_other_starting_adapter(recipe, folder)
            recipe = recipe.with_keys("lora", path=folder.as_started(recipe).lora.path)
        recorded = folder.pins if folder else Pins()
        if recipe.model.trim and trimmed_folder.exists():  # perhaps trimmed for another layout
            check_recipe(recipe.with_keys("model", trim=None), read_config(trimmed_folder))
        else:
            model = recorded.apply(recipe).model
            check_recipe(recipe, model_config(model.path, model.revision))
        pins = recorded.resolve(recipe, has_trimmed_model=trimmed_folder.exists())
        pinned = pins.apply(recipe)
        source = open_source(pinned, trimmed_folder)
        tokenizer = tokenizer_for(source, recipe, toolbox)
        adapter, teacher = adapter_of(recipe, source.family, source.text_config), None
        if adapter and adapter.folder:
            warn_of_dropout(adapter.folder)
            warn_of_other_base(adapter.folder, recipe.model, source.folder)
        if of_teacher := pinned.for_teacher:
            teacher = open_teacher(of_teacher, source, trimmed_folder.with_name(TEACHER_FOLDER))
        bad_rows_file = folder.bad_rows_file if folder else None
        train, held_out = open_prompts(
            pinned,
            tokenizer,
            scorers.check,
            bad_rows_file,
            objects.tables,
            toolbox.schemas,
            with_training=with_training,
        )
        parts, validation = [*train, *held_out], audit(train, held_out)
        for scorer in scorers:
            if not toolbox.environments:
                scorer.refuse_rewards_of_environments()
            own = [part for part in parts if scorers.of_set(part.set_name) is scorer]
            scorer.warn_of_failing_references(_spread_prompts(own))
        if folder:
            resumes = bool(saved_checkpoints(folder.checkpoints))
            if not resumes:  # it starts again, perhaps from another model
                folder.reference_file.unlink(missing_ok=True)
            modules = [file for scorer in scorers for file in scorer.files] + toolbox.files
            code = fingerprint_code(recipe, modules, objects.reward_sources)
            keep_starting_adapter(recipe, folder)
            if adapter and adapter.folder:  # every node has the run folder, but maybe not lora.path
                adapter = replace(adapter, folder=folder.starting_adapter.resolve())
            models = source, teacher.source if teacher else None
            check_and_record_inputs(folder.inputs_file, resumes, recipe, models, parts, pins, code)
        recipe = with_steps(recipe, train)
        yield Inputs(
            recipe, source, tokenizer, train, validation, scorers, toolbox, adapter, teacher
        )


def _spread_prompts(parts: Sequence[PromptSet]) -> Iterator[Prompt]:
    """Yields an even sample of the user's own rows."""
    for part in (part for part in parts if not part.source.is_task):
        stride = math.ceil(len(part) / SAMPLED_ROWS) or 1
        yield from filter(None, map(part.read, range(0, len(part), stride)))
