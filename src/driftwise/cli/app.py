"""The `driftwise` command. Each subcommand is `cli/<name>.py:<name>`, imported only when it is called."""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from driftwise import __version__
from driftwise.errors import DriftwiseError, DriftwiseWarning

COMMANDS = {
    "demo": "Train a small model, drift its images and write a report.",
    "assess": "Estimate, without labels, whether adapting helps on your images.",
    "run": "Compare adaptation methods with the frozen model on labelled images.",
    "report": "Write the report of a result folder again, from its stored predictions.",
    "predict": "Adapt to unlabelled images, a video or a camera, and label them.",
    "export": "Write an adapted model as a frozen one, or as an ONNX file that goes on adapting.",
    "serve": "Serve a model over HTTP, adapting to each camera separately.",
    "train": "Train a source model.",
    "bench": "Measure each method's time and memory on a model.",
    "sweep": "Run a grid of methods, settings, streams and seeds from a TOML file.",
    "reproduce": "Rerun a table or figure of the papers.",
}
_MOST_REMEMBERED = 1000
_CAMERA_ADDRESS = re.compile(r"((?:rtsp|http)s?:/+)\S*(?:@|pwd=|pass\w*=)\S*", re.IGNORECASE)

app = App(
    name="driftwise",
    help="Keep a vision model accurate while its input drifts, without labels.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for position, (name, summary) in enumerate(COMMANDS.items()):
    app.command(f"driftwise.cli.{name}:{name}", name=name, help=summary, sort_key=position)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 0, 1 for bad input, 2 for bad flags, 130 when interrupted."""
    try:
        with _plain_warnings():
            code = app(argv, exit_on_error=False)
    except CycloptsError:  # already printed
        return 2
    except DriftwiseError as error:
        # A camera's address may have been given where a file belongs, and is then repeated in the message.
        print("Error:", _CAMERA_ADDRESS.sub(r"\1…", str(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return code if isinstance(code, int) else 0


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each of driftwise's own warnings once, as a sentence without a file and a line number."""
    seen: set[str] = set()
    with warnings.catch_warnings():
        show_as_usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
            if not issubclass(category, DriftwiseWarning):
                show_as_usual(message, category, *where, **more)
            elif str(message) not in seen:
                if len(seen) > _MOST_REMEMBERED:  # A camera may run for years.
                    seen.clear()
                seen.add(str(message))
                print(f"Note: {message}", file=sys.stderr)

        warnings.showwarning = show
        warnings.simplefilter("always", DriftwiseWarning)
        yield
