"""An environment: Greenroom makes one object for each episode."""

import random
import re

GUESSES = 3


class GuessingGame:
    def start(self, low: int, high: int) -> None:
        """Gets the columns that it names. Returning nothing keeps the data's prompt."""
        self.secret = random.randint(low, high)  # Greenroom seeds `random`, alike for all of a prompt's samples
        self.guesses_left = GUESSES

    def step(self, response: str) -> tuple[str, float, bool]:
        """Gets the model's turn. Returns what the model reads next, the turn's reward, and whether the game is over."""
        self.guesses_left -= 1
        over = self.guesses_left == 0
        numbers = re.findall(r"\d{1,9}", response)
        if len(numbers) != 1:
            return "Reply with one number.", 0.0, over  # a penalty would teach the model never to end a turn
        guess = int(numbers[0])
        if guess == self.secret:
            return "Right!", 1.0, True
        return f"{'Higher' if guess < self.secret else 'Lower'} than {guess}. Guess again.", 0.1, over

    # With these two, a resumed run goes on with its paused games, rather than start them again.
    def state(self) -> dict[str, int]:
        return {"secret": self.secret, "guesses_left": self.guesses_left}

    def restore(self, state: dict[str, int]) -> None:
        self.secret, self.guesses_left = state["secret"], state["guesses_left"]
