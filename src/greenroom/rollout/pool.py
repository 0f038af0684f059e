"""The episodes that are alive: a fixed number of slots, refilled from the prompt stream as responses end."""

import logging
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from greenroom.config.training import RolloutConfig
from greenroom.data import Prompts, PromptStream
from greenroom.errors import InputError
from greenroom.rollout.player import Sampling
from greenroom.rollout.team import Team
from greenroom.types import Dialogue, Episode, Metrics, Segment, Status, Task

log = logging.getLogger(__name__)

_SAVED_LISTS = ("tokens", "actions", "steps", "logprobs", "rewards", "penalties", "values", "advantages")


@dataclass(frozen=True)
class Window:
    """What one step's sampling gave."""

    segments: list[Segment]  # those to train on
    ended: list[Episode]  # failed ones too
    metrics: Metrics


class Pool:
    def __init__(
        self, prompts: Prompts, stream: PromptStream, player: Team, config: RolloutConfig, seed: int
    ) -> None:
        self._prompts, self._stream, self._player, self._config = prompts, stream, player, config
        self._sampling = Sampling(seed, config.temperature, config.window, training=True)
        self._paused: list[Episode] = []
        self._started = 0
        self._task: Task | None = None  # the newest prompt, some of whose samples may still be to start
        self._held: dict[str, Any] | None = None  # at lag 1, the next step's window, in the form that is saved

    def advance(self, step: int) -> Window:
        """This step's window. At lag 1 it is a copy, as its paused episodes go on while it is trained on."""
        if not self._config.lag:
            return self.sample(step)
        held = self._held or _saved_window(self.sample(step))
        episodes = {saved["id"]: self._restored(saved) for saved in held["episodes"]}
        segments = [Segment(episodes[id], start) for id, start in held["segments"]]
        return Window(segments, [episodes[id] for id in held["ended"]], held["metrics"])

    def hold(self, ahead: Window, trained: Window) -> None:
        """Keep a window for the next step, with what training has meanwhile noted on its episodes' earlier actions."""
        copies = {segment.episode.id: segment.episode for segment in trained.segments}
        for episode in _episodes(ahead):
            if (copy := copies.get(episode.id)) and copy.steps == episode.steps[: len(copy.steps)]:  # not restarted
                episode.values, episode.advantages = list(copy.values), list(copy.advantages)
                episode.penalties[: len(copy.penalties)] = copy.penalties
        self._held = _saved_window(ahead)

    def sample(self, step: int) -> Window:
        """Refill the free slots, sample a window of every episode, and score those that end."""
        free = self._config.prompts * self._config.samples - len(self._paused)
        episodes = self._paused + [self._start() for _ in range(free)]
        segments = [Segment(episode, len(episode.actions)) for episode in episodes]
        played = self._player.play(episodes, step, self._sampling)
        self._paused = [episode for episode in episodes if episode.status is Status.PAUSED]
        left_out = {Status.FAILED} if self._config.train_capped else {Status.FAILED, Status.CAPPED}
        return Window(
            segments=[segment for segment in segments if segment.episode.status not in left_out],
            ended=[episode for episode in episodes if episode.status is not Status.PAUSED],
            metrics={**_means(played.figures), **_tally(segments), "rollout/decode_steps": played.decode_steps},
        )

    def state(self) -> dict[str, Any]:
        return {
            "stream": self._stream.place,
            "started": self._started,
            "row": None if self._task is None else self._task.row,
            "paused": [_saved(episode) for episode in self._paused],
        } | ({"held": self._held} if self._held else {})

    def restore(self, state: dict[str, Any]) -> None:
        self._stream.place, self._started = state["stream"], state["started"]
        self._task = None if state["row"] is None else self._task_at(state["row"])
        self._held = state.get("held")
        paused = [self._restored(saved) for saved in state["paused"]]
        stranded = {episode for episode in paused if not self._player.can_resume(episode)}
        self._paused = [_afresh(episode) if episode in stranded else episode for episode in paused]
        if stranded:
            log.warning(
                "%d paused episodes start again, because their environment saved no state. The run will differ from "
                "an unbroken one. To resume exactly, give the class `state` and `restore` methods.",
                len(stranded),
            )

    def _restored(self, saved: dict[str, Any]) -> Episode:
        episode = Episode(saved["id"], saved["id"] // self._config.samples, self._task_at(saved["row"]), [])
        if opening := saved.get("opening"):
            episode.open_with(opening["prompt"], opening["text"], tuple(saved["tokens"][: opening["length"]]))
        dialogue = Dialogue(**deepcopy(saved["dialogue"])) if "dialogue" in saved else None
        episode.status, episode.response = Status(saved.get("status", Status.PAUSED)), saved.get("response", "")
        lists: dict[str, Any] = {name: list(saved[name]) for name in _SAVED_LISTS}
        return replace(episode, dialogue=dialogue, **lists)

    def _start(self) -> Episode:
        group, sample = divmod(self._started, self._config.samples)
        if self._task is None or sample == 0:
            self._task = self._stream.next()
        self._started += 1
        return Episode(self._started - 1, group, self._task, list(self._task.ids))

    def _task_at(self, row: int) -> Task:
        if (task := self._prompts.task(row)) is None:
            raise InputError(
                f"The checkpoint goes on with row {row}, which is now left out. Restore the data settings."
            )
        return task


def _saved(episode: Episode) -> dict[str, Any]:
    task = episode.task
    saved = {"id": episode.id, "row": task.row, **{name: list(getattr(episode, name)) for name in _SAVED_LISTS}}
    if episode.data_task:
        saved["opening"] = {"prompt": task.prompt, "text": task.text, "length": len(task.ids)}
    return saved | {"dialogue": asdict(episode.dialogue)} if episode.dialogue else saved


def _episodes(window: Window) -> list[Episode]:
    return list(dict.fromkeys([*(segment.episode for segment in window.segments), *window.ended]))


def _saved_window(window: Window) -> dict[str, Any]:
    return {
        "episodes": [_saved(one) | {"status": one.status.value, "response": one.response} for one in _episodes(window)],
        "segments": [[segment.episode.id, segment.start] for segment in window.segments],
        "ended": [episode.id for episode in window.ended],
        "metrics": window.metrics,
    }


def _afresh(episode: Episode) -> Episode:
    task = episode.data_task or episode.task
    return Episode(episode.id, episode.group, task, list(task.ids))


def _tally(segments: list[Segment]) -> Metrics:
    statuses = Counter(segment.episode.status for segment in segments)
    finished = [segment.episode for segment in segments if segment.episode.finished]
    return {
        **_means([{"reward/mean": each.reward, "response/mean_length": len(each.actions)} for each in finished]),
        "episodes/finished": len(finished),
        "episodes/paused": statuses[Status.PAUSED],
        "episodes/capped": statuses[Status.CAPPED],
        "episodes/failed": statuses[Status.FAILED],
        "tokens/sampled": sum(map(len, segments)),
    }


def _means(figures: list[Metrics]) -> Metrics:
    columns = defaultdict(list)
    for each in figures:
        for name, figure in each.items():
            columns[name].append(figure)
    return {name: fmean(column) for name, column in columns.items()}
