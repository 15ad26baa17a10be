"""A chat gateway for any OpenAI-compatible model, by default a scripted one on loopback."""

import argparse
import os
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import openai

from examples.model_server import ModelServer
from stallwatch import ConfigError, Settings, Supervisor, instrument

from .agent import Agent
from .server import Gateway

CONFIG = Path(__file__).with_name("config.yaml")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.gateway", description=__doc__)
    add, env = parser.add_argument, os.environ.get
    add("--base-url", default=env("GATEWAY_BASE_URL"), help="the model's API, or GATEWAY_BASE_URL")
    add("--model", default=env("GATEWAY_MODEL"), help="the model's name, or GATEWAY_MODEL")
    add("--api-key", default=env("GATEWAY_API_KEY"), help="its key; better, GATEWAY_API_KEY")
    add("--config", default=CONFIG, help="default: the config.yaml beside this program")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 for any that is free")
    add("--origin", action="append", default=[], help="another address that the page is opened at")
    add("--drain", type=float, default=3, help="seconds for runs to finish at shutdown; default: 3")
    args = parser.parse_args()
    if bool(args.base_url) != bool(args.model):
        parser.error("--base-url and --model go together")
    if args.base_url and not args.base_url.startswith(("http://", "https://")):
        parser.error("--base-url must start with http:// or https://")
    if not 0 <= args.drain <= 3600:
        parser.error("--drain must be from 0 to 3600")
    return args


def main() -> None:
    args = parse_arguments()
    with ExitStack() as stack:
        try:
            settings = Settings.load(args.config)
            listener = stack.enter_context(socket.create_server((args.host, args.port)))
        except ConfigError as error:
            raise SystemExit(str(error)) from None
        except (OSError, OverflowError) as error:
            raise SystemExit(f"Cannot listen: {error}. Try another --port or --host.") from None

        instrument()  # From here on, each run hears the requests that its agent makes.
        client = openai.AsyncOpenAI(
            base_url=args.base_url or stack.enter_context(ModelServer()).base_url,
            api_key=args.api_key or "unused",
            timeout=None,  # The supervisor decides when a call has taken too long.
            # A proxy from the environment could not reach the scripted model.
            http_client=openai.DefaultAsyncHttpxClient(trust_env=bool(args.base_url)),
        )
        agent = Agent(client, args.model or "scripted", settings.max_iterations)

        port = listener.getsockname()[1]
        hosts = (args.host, "127.0.0.1", "localhost")
        origins = [f"http://{host}:{port}".removesuffix(":80") for host in hosts]
        origins += [origin.rstrip("/") for origin in args.origin]
        print(f"Open {origins[0]} to chat with the model {agent.model!r}. Ctrl-C ends.", flush=True)
        Gateway(Supervisor(settings), agent, origins, args.drain).run([listener])


if __name__ == "__main__":
    # uvicorn raises the signal again once it has shut down. This makes both a normal exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main()
