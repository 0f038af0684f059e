"""`greenroom plan`."""

import json
import sys
from contextlib import redirect_stdout

from greenroom.cli.arguments import AsJson, ConfigArguments, config_from
from greenroom.cli.ranks import Ranks
from greenroom.text import printable


def plan(arguments: ConfigArguments = None, as_json: AsJson = False, ranks: Ranks = None) -> None:
    """Show what a run would do, without loading weights."""
    config = config_from(arguments)
    from greenroom.plan import make_plan

    with redirect_stdout(sys.stderr):  # A reward file may print.
        planned = make_plan(config, ranks=ranks)
    print(json.dumps(planned.as_json(), indent=2) if as_json else printable("\n".join(planned.summary())))
