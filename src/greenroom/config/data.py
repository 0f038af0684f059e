"""The `data` block."""

from greenroom.config.section import Auto, Section


class DataConfig(Section):
    train: str | None = None
    """A file, a folder or a hub id."""
    eval: str | None = None
    """Held-out prompts, in the same forms."""
    prompt_column: str = "auto"
    """The column that holds the prompt."""
    answer_column: str | None = "auto"
    """The column that rewards get as `answer`."""
    template: str | None = None
    """Builds the prompt from columns, as in "{question} End with the number."."""
    chat: bool | Auto = "auto"
    """Whether to use the tokenizer's chat template; `auto` does where it has one."""
    shuffle: bool = True
    """Whether each pass over the data takes a new order."""
