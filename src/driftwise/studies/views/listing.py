"""The list of studies, with the data that each needs."""

from driftwise.data.benchmarks import BENCHMARKS
from driftwise.studies.catalogue import paper_streams, studies


def listing() -> str:
    width = max(map(len, (*studies(), *paper_streams()))) + 2
    lines = ["Studies, with the streams that each runs on:"]
    for name, study in studies().items():
        lines.append(f"  {name:{width}}{study.title} [{', '.join(study.streams) or 'your own --model and --data'}]")
    lines += ["", "Streams, with what each needs under --root:"]
    for name, stream in paper_streams().items():
        model = stream.keys.get("weights") or f"{stream.keys['model']}, which is downloaded"
        lines.append(f"  {name:{width}}{stream.title}: {BENCHMARKS[stream.benchmark].folder}/ and {model}")
    return "\n".join([*lines, "", "Run one with `driftwise reproduce STUDY --root DIR`, or give --model and --data."])
