"""Sampling on several ranks: each plays its share of the episodes, and all learn what happened in the others."""

from collections.abc import Sequence
from dataclasses import dataclass

from greenroom.rollout.player import Played, Player, Sampling
from greenroom.types import Episode
from greenroom.world import World


@dataclass(frozen=True)
class Team:
    player: Player
    world: World
    run: int  # this many neighbouring episodes go to one rank, so that a prompt's samples share their pass over it

    def play(self, episodes: Sequence[Episode], step: int, sampling: Sampling) -> Played:
        # By id, so that an episode stays on the rank that holds its environment.
        mine = [each for each in episodes if each.id // self.run % self.world.size == self.world.rank]
        shares = self.world.each(lambda: (self.player.play(mine, step, sampling), mine))
        played = {
            each.id: each for rank, (_, theirs) in enumerate(shares) if rank != self.world.rank for each in theirs
        }
        for episode in episodes:
            if episode.id in played:
                vars(episode).update(vars(played[episode.id]))
        return Played(
            decode_steps=max(share.decode_steps for share, _ in shares),
            figures=[figures for share, _ in shares for figures in share.figures],
        )

    def can_resume(self, episode: Episode) -> bool:
        return self.player.can_resume(episode)
