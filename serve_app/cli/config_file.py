"""A YAML file for `serve deploy`, as the settings of a service on this machine alone."""

from pathlib import Path
from typing import Any

import yaml

from serve_app.cli.console import UsageError, read_user_text, say
from serve_app.cli.launch import BUILDER


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of a repeated key, so a forgotten dash would take a model away."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> dict[str, Any]:
    """The fields of `Settings`, not yet validated."""
    try:
        config = yaml.load(read_user_text(path), _Loader)
        (application,) = config["applications"]
        if application["import_path"] != BUILDER:
            raise UsageError(f"{path} is not a config of gemma-serve's: its import_path must be {BUILDER}")
        settings = {**application["args"]}
        http = config.get("http_options") or {}
        ignored = [
            key for key in ("routers", "spread_routers") if settings.pop(key, None) not in (None, False, 1)
        ]
        for deployment in application.get("deployments") or ():
            settings |= deployment.get("user_config") or {}
            ignored += deployment.keys() - {"name", "user_config"}
        if application.get("runtime_env"):  # which may hold the API key
            raise UsageError(
                f"{path} has a runtime_env, which only a cluster applies: export its variables instead"
            )
        ignored += application.keys() - {"name", "import_path", "args", "deployments", "runtime_env"}
        settings["listen"] = {
            **(settings.get("listen") or {key: http[key] for key in ("host", "port") if key in http})
        }
        if any(key.startswith("ssl") for key in http):
            raise UsageError(f"{path} asks for TLS, which only Serve's proxy has: run it with `serve deploy`")
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        message = "must have one entry under `applications`, with `import_path` and `args`"
        raise UsageError(f"{path} {message}. `gemma-serve plan -o FILE` writes such a file") from None
    if ignored:
        say(f"Warning: only a cluster uses these keys of {path}: {', '.join(sorted(ignored))}")
    return settings
