"""Withholding credentials from the settings and scripts of a run, before they are shown to others.

A site's variables, commands and arguments may hold a secret under any name. Of those, only what is known to be harmless
is kept. Other text cannot be treated so: it loses what looks like a credential, and copies of those already found.
"""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mlhpc.formats.run_folder import CONFIG_FILE, LAUNCH_FILE
from mlhpc.utils.credentials import SECRET_NAME, WITHHELD, redact

SCRIPT_SUFFIXES = (".sh", ".sbatch", ".slurm")
SETTINGS_FILES = (LAUNCH_FILE, "launch.yaml", CONFIG_FILE)
_LARGEST_YAML = 10**6  # a larger file holds no settings, and would be slow to parse

_HARMLESS_VARIABLE = re.compile(
    r"(CCL|NCCL|RCCL|NVSHMEM|GLOO|CUDA|CUDNN|CUBLAS|NVIDIA|HIP|HSA|ROCM|ROCR|MIOPEN|ZE|SYCL|(PY)?TORCH[A-Z]*|TRITON"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|MALLOC|MPICH|MPIR|I_MPI|OMPI|PMIX|MV2|UCX|UCC|FI|OFI|SHARP|HCOLL|HDF5|LC"
    r"|CRAY|MLHPC)_\w+|SLURM_([CG]PU_BIND|MEM_BIND|DISTRIBUTION|HINT|MPI_TYPE|NETWORK)"
    r"|(LD_LIBRARY_|PYTHON|MODULE)?PATH|LD_PRELOAD|PYTHON(UNBUFFERED|NOUSERSITE)|MASTER_(ADDR|PORT)|LANG"
)
_HARMLESS_OPTION = re.compile(
    r"--?(job-name|account|partition|reservation|qos|constraint|time(-min)?|exclude|array|nodes|nodelist|signal|output"
    r"|error|open-mode|dependency|exclusive|ntasks[a-z-]*|[cg]pus?[a-z-]*|gres[a-z-]*|mem[a-z-]*|threads-per-core|hint"
    r"|distribution|network|switches|mpi|np|ppn|depth|hosts?|hostfile|iface|launcher|(bind-to|map-by|rank-by)|mca"
    r"|interleave|physcpubind|preferred|bind|volume|container-(mounts|workdir|name)|module|trace|config)|-[ACGN]"
)
_TAKES_HARMLESS_WORDS = re.compile(
    r"(sudo )?(module|ml|ulimit|umask|cd|set|unset|sysctl|(conda|(micro)?mamba|source) activate|spack (load|env))( |$)"
)
# A long run of letters and digits outside a path is a key, even where a harmless value is expected.
_RANDOM = re.compile(r"(?=[^/]*$).*(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{16}")
_OUR_COMMAND = re.compile(r"\bmlhpc(/__main__\.py)? (train|launch)\b")
_HEAD = 8  # words of a command, among which its program is looked for
_HARMLESS_WORD = re.compile(
    r"--[a-z][a-z-]*|--|-[A-Za-z]|-g?env[a-z]*|[0-9]{1,5}([:,.-][0-9]{1,5})*[KMGT]?|(?i:true|false|on|off|all|none)"
    r"|(\$\{?[A-Z_]*\}?|~|\.{1,2}|/[a-z]\w{0,15}|/Users)(/[\w./:${}+-]*)?|"  # a variable, a path, or nothing
    r"|export|exec|exit|source|env|sudo|sh|bash|echo|cat|tee|sync|conda|spack|srun|mpiexec|mpirun|numactl|python3?"
    r"|if|then|else|fi|for|in|do|done|profile|mlhpc[a-z._]*|train|launch|apptainer|singularity|shifter|" + WITHHELD
)
_COMMANDS = re.compile(r"cache(\.command)?|(site\.)?(env|setup|wrapper|container\.args|(sbatch|srun|mpiexec)_args)")
_NOT_ONE_NAME = re.compile(r"[\s={]|^[^/]*:[^/]*@(?!sha256:)")  # a command, or a login before a registry
_SHELL_TOKEN = re.compile(
    r"""(?P<separator>[;|&()`\n])|(?<!\S)(?P<comment>#.*)|(?:[^\s;|&<>()`'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
)
_JOB_SCRIPT = re.compile(r"(.*?) <<'END OF SETTINGS'\n(.*)^END OF SETTINGS$(.*)", re.DOTALL | re.MULTILINE)


class Redactor:
    """Remembers what it has withheld, so as to recognise it elsewhere. Give it the settings before any other text."""

    def __init__(self) -> None:
        self.withheld: list[str] = []  # the names, never the values
        self._values: dict[str, str] = {}  # each with its name
        self._secrets: dict[str, str] = {}  # those too distinctive to be an ordinary word of code
        for name, value in os.environ.items():
            if SECRET_NAME.search(name):
                self._remember(name, value, is_surely_secret=True)

    @classmethod
    def of_folders(cls, *folders: Path) -> "Redactor":
        """Return a redactor that knows the secrets in the settings and batch scripts of these runs or launches."""
        redactor = cls()
        for folder in folders:
            for path in filter(Path.is_file, [*(folder / name for name in SETTINGS_FILES), *folder.glob("*.sbatch")]):
                with contextlib.suppress(OSError), path.open(errors="replace") as stream:
                    redactor.file(path.name, stream.read(_LARGEST_YAML))
        return redactor

    def _remember(self, name: str, value: str, is_surely_secret: bool) -> None:
        if len(value) >= 6 and value != WITHHELD:
            self._values.setdefault(value, name)
        if re.fullmatch(r"[^\s/]\S{7,}", value) and re.search("[0-9]", value) and re.search("[A-Za-z]", value):
            is_random = len(value) >= 16 and not re.search("[/.]", value)
            if is_surely_secret or is_random:
                self._secrets.setdefault(value, name)

    def _withhold(self, name: str, value: str, is_surely_secret: bool = True) -> str:
        self.withheld.append(name)
        self._remember(name, value, is_surely_secret)
        return WITHHELD

    def _replace(self, text: str, known: dict[str, str]) -> str:
        for value in sorted(known, key=len, reverse=True):
            if value in text:
                text = text.replace(value, WITHHELD)
                self.withheld.append(known[value])
        return text

    def text(self, text: str, is_python: bool = False) -> str:
        """Clean code or prose, in which an ordinary word must stay even if a withheld value happens to equal it."""
        return redact(self._replace(text, self._secrets), is_python, self._withhold)

    def message(self, text: str) -> str:
        """Clean a failure's message, which may quote any withheld value."""
        return self.text(self._replace(text, self._values))

    def _harmless(self, value: str, key: str) -> str:
        """Clean a value that its name or its place shows to be harmless."""
        return self._withhold(key, value) if _RANDOM.match(value) else self.text(value)

    def _variable(self, name: str, value: str, key: str) -> str:
        if SECRET_NAME.search(name) and not re.fullmatch(rf"\$\{{?[A-Z_]*\}}?|{WITHHELD}|", value):
            return self._withhold(key, value)
        if _HARMLESS_VARIABLE.fullmatch(name) or _HARMLESS_WORD.fullmatch(value):
            return self._harmless(value, key)
        redact(value, found=self._withhold)  # a proxy's password may be quoted without the rest of its address
        return self._withhold(key, value, is_surely_secret=False)

    def _word(self, word: str, before: Sequence[str], key: str) -> str:
        """Clean one word of a command, given the command's earlier words."""
        previous, (name, equals, value) = before[-1] if before else "", word.partition("=")
        if re.fullmatch(r"-[\w-]+|[A-Z_]+", previous) and SECRET_NAME.search(previous) and not word.startswith("--"):
            return self._variable(previous, word, f"{key} ({previous})")
        if _OUR_COMMAND.search(" ".join(before[:_HEAD])):
            return f"{name}={self.settings(value, name.lstrip('+-'))}" if equals else self.text(word)
        if previous in ("-c", "-lc") and " " in word:
            return self.shell(word, key)
        if len(parts := re.split(r",(?=\w+=)", word)) > 1:  # as in --export=ALL,NAME=VALUE
            return ",".join(self._word(part, before, key) for part in parts)
        if _HARMLESS_OPTION.fullmatch(previous) and not (equals or word.startswith("-")):
            return self._harmless(word, key)
        if equals and re.fullmatch(r"--[a-z][a-z-]*", name):
            return f"{name}={self._word(value, [name], key)}"
        if equals and value.strip("=") and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            return f"{name}={self._variable(name, value, f'{key} ({name})')}"
        is_name = re.fullmatch(r"-x|-g?env|export", previous) and re.fullmatch(r"[A-Z][A-Z0-9_]*", word)
        is_value = _HARMLESS_VARIABLE.fullmatch(previous) or before[-2:-1] == ["--mca"]
        is_argument = _TAKES_HARMLESS_WORDS.match(" ".join([*before, word][:3]))
        is_known = _HARMLESS_WORD.fullmatch(word) or _HARMLESS_OPTION.fullmatch(word)
        if is_name or is_value or is_argument or is_known:
            return self._harmless(word, key)
        return self._withhold(key, word, is_surely_secret=False)

    def words(self, words: Sequence[str], key: str) -> list[str]:
        """Clean a command or a list of arguments. A wrapper's first word is the name of a program."""
        cleaned = []
        for index, word in enumerate(words):
            before = [*words[: min(index, _HEAD)], *words[max(_HEAD, index - 2) : index]]
            is_program = index == 0 and key.endswith("wrapper") and re.fullmatch(r"[\w./+-]+", word)
            cleaned.append(word if is_program else self._word(word, before, key))
        return cleaned

    def start(self, start: dict[str, Any]) -> dict[str, Any]:
        """Clean a launch's record of the commands that started a run. They repeat the site's wrapper and arguments."""
        return {
            name: self.words(list(map(str, value)), f"the {name}'s command") if isinstance(value, list) else value
            for name, value in start.items()
        }

    def shell(self, code: str, key: str) -> str:
        """Clean shell code word by word."""
        before: list[str] = []

        def clean(token: re.Match[str]) -> str:
            if token["separator"]:
                before.clear()
                return token[0]
            if token["comment"]:  # it may say anything
                return f"# {self._withhold(key, token[0], is_surely_secret=False)}"
            word = "".join(shlex.split(token[0]))
            cleaned = self._word(word, before, key)
            before.append(word)
            del before[_HEAD:-2]
            return token[0] if cleaned == word else shlex.quote(cleaned)

        return _SHELL_TOKEN.sub(clean, code)

    def settings(self, value: Any, key: str = "") -> Any:
        """Clean the setting with this dotted key, or a whole tree of them. A site's own file may omit `site.`."""
        if isinstance(value, dict):
            return {name: self.settings(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
        if isinstance(value, list):
            if _COMMANDS.fullmatch(key) and not key.endswith("setup"):
                return self.words([str(word) for word in value], key)
            return [self.settings(item, key) for item in value]
        if not isinstance(value, str):
            return value
        section, _, name = key.rpartition(".")
        if section in ("env", "site.env"):
            return self._variable(name, value, key)
        if _COMMANDS.fullmatch(key) or (key.partition(".")[0] == "site" and _NOT_ONE_NAME.search(value)):
            return self.shell(value, key)
        if re.fullmatch(r"(?i)\w*(token|secret|password|api_?key)", name):
            return self._variable(name, value, key) if len(value) >= 6 else value
        return self.text(value)

    def _yaml_node(self, node: yaml.Node, key: str, seen: set[int]) -> None:
        if id(node) in seen:  # an alias
            return
        seen.add(id(node))
        if isinstance(node, yaml.MappingNode):
            for name, inner in node.value:
                inner_key = key if name.value == "<<" else f"{key}.{name.value if isinstance(name.value, str) else ''}"
                self._yaml_node(inner, inner_key.lstrip("."), seen)
        elif isinstance(node, yaml.SequenceNode):
            scalars = [item for item in node.value if isinstance(item, yaml.ScalarNode)]
            for item, cleaned in zip(scalars, self.settings([item.value for item in scalars], key), strict=True):
                _set_text(item, cleaned)
            for item in node.value:
                if not isinstance(item, yaml.ScalarNode):
                    self._yaml_node(item, key, seen)
        elif not node.tag.endswith(":null"):
            _set_text(node, self.settings(node.value, key))

    def _yaml(self, text: str) -> str:
        """Clean YAML node by node, so that every other value keeps its spelling and no alias is expanded."""
        count = len(self.withheld)
        try:
            root = yaml.compose(text, yaml.SafeLoader) if len(text) < _LARGEST_YAML else None
            if root is None:
                return text
            self._yaml_node(root, "", set())
        except (yaml.YAMLError, RecursionError):
            return text
        return yaml.serialize(root, allow_unicode=True, width=2**30) if len(self.withheld) > count else text

    def _script(self, text: str, name: str) -> str:
        if job := _JOB_SCRIPT.fullmatch(text):
            head, settings, tail = self._script(job[1], name), self._yaml(job[2]), self._script(job[3], name)
            return f"{head} <<'END OF SETTINGS'\n{settings}END OF SETTINGS{tail}"
        lines = []
        for line in text.replace("\\\n", " ").split("\n"):
            if line.startswith("#SBATCH "):
                lines.append("#SBATCH" + self.shell(line.removeprefix("#SBATCH"), name))
            elif line.startswith("#!/") and not lines:
                lines.append(line)
            elif not line.lstrip().startswith("#"):  # a comment may say anything
                lines.append(self.shell(line, name))
        return "\n".join(lines)

    def _messages(self, value: Any, is_message: bool = False) -> Any:
        if isinstance(value, dict):
            told = ("reason", "refused", "doctor", "stopped")
            return {name: self._messages(inner, is_message or name in told) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._messages(item, is_message) for item in value]
        return self.message(value) if is_message and isinstance(value, str) else value

    def _json(self, text: str) -> str:
        count = len(self.withheld)
        try:
            document = dict(json.loads(text))
            if "settings" in document:
                document["settings"] = self.settings(document["settings"])
            if isinstance(document.get("command"), list):  # a script of the user's may have called `mlhpc.train`
                document["command"] = self.words([str(word) for word in document["command"]], "the command line")
            if isinstance(document.get("start"), dict):
                document["start"] = self.start(document["start"])
            document = self._messages(document)
        except (ValueError, TypeError, RecursionError):
            return text
        return json.dumps(document, indent=2) + "\n" if len(self.withheld) > count else text

    def file(self, name: str, text: str) -> str:
        """Clean a file of settings, a batch script, or the record of a launch or a run."""
        if name.endswith(SCRIPT_SUFFIXES):
            return self._script(text, name)
        return self._json(text) if name.endswith(".json") else self._yaml(text)


def without_values_of(command: str, output: str) -> str:
    """Clean what a site's shell command printed, before it goes into a message and so into a job's log."""
    redactor = Redactor()
    redactor.shell(command, "a command")
    return redactor.message(output)


def _set_text(node: yaml.Node, text: str) -> None:
    if text != node.value:
        node.tag, node.value = "tag:yaml.org,2002:str", text
