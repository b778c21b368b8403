import asyncio

from serve_app.cli import main


async def exit_status(*arguments):
    """On a thread, since the service that it calls runs in the test's loop."""

    def run():
        try:
            return main(arguments)
        except SystemExit as stop:
            return stop.code

    return await asyncio.to_thread(run)
