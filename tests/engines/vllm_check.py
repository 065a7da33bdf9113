"""Runs in the pinned vLLM's own environment: `python vllm_check.py REQUEST RESPONSE`. See conftest.py."""

import copy
import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser


class Parser(FlexibleArgumentParser):
    def error(self, message):
        raise ValueError(message)


def check(parser, words, stand_in):
    parsed = parser.parse_args(words)
    parsed.model = parsed.model_tag or parsed.model
    validate_parsed_serve_args(parsed)
    values = copy.deepcopy(vars(parsed))
    if stand_in:
        if not Path(parsed.model).exists():
            parsed.model = stand_in
        if parsed.tokenizer and not Path(parsed.tokenizer).exists():
            parsed.tokenizer = stand_in
        AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
    return values


def plain(value):
    fields = getattr(value, "__dataclass_fields__", None)  # some have slots, and so no vars()
    return {name: getattr(value, name) for name in fields} if fields else str(value)


def main(request_file, response_file):
    request = json.loads(Path(request_file).read_text())
    # The CPU platform's own rules need kernels that this environment lacks, and do not hold on a GPU.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    type(current_platform).is_sleep_mode_available = lambda _: True  # as on a GPU
    parser = make_arg_parser(Parser())
    results = []
    for words in request["command_lines"]:
        try:
            results.append({"values": check(parser, words, request["stand_in"]), "error": None})
        except (Exception, SystemExit) as refusal:
            results.append({"values": {}, "error": f"{type(refusal).__name__}: {refusal}"})
    Path(response_file).write_text(json.dumps(results, default=plain))


if __name__ == "__main__":
    main(*sys.argv[1:])
