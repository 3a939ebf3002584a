"""`cudatriage signatures`: browse and test the signature database."""

import difflib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from cudatriage.api.read_logs import check_examples
from cudatriage.cli.output import signatures_option
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.causes.engine import check_rule
from cudatriage.diagnosis.database import Database, Signature
from cudatriage.errors import TriageError
from cudatriage.views import printable


@click.group("signatures", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> int:
    """List, show or check the signatures that explain errors."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
    return 0


@command.command("list")
@signatures_option
def list_signatures(signature_dirs: Sequence[Path]) -> int:
    """One line for each signature: id, family and title."""
    signatures = signature_files.load(signature_dirs).signatures
    width = max(len(signature.id) for signature in signatures)
    _print(f"{s.id:{width}}  {s.family or '(after-effect)':18}  {s.title}" for s in signatures)
    return 0


@command.command("show")
@click.argument("signature_id", metavar="ID")
@signatures_option
def show(signature_id: str, signature_dirs: Sequence[Path]) -> int:
    """All that one signature says."""
    database = signature_files.load(signature_dirs)
    if (signature := database.get(signature_id)) is None:
        ids = [known.id for known in database.signatures]
        near = difflib.get_close_matches(signature_id, ids, 1)
        near += sorted((known for known in ids if signature_id in known), key=len)
        hint = f"did you mean {near[0]}?" if near else "see `cudatriage signatures list`"
        raise TriageError(f"there is no signature {signature_id!r}: {hint}")
    _print(_describe(signature, database))
    return 0


@command.command("check")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
def check(folder: Path | None) -> int:
    """Run the examples of the signatures and cause rules in DIR, or of the built-in ones."""
    database = signature_files.load([folder] if folder else [])
    wanted = signature_files.ids_in(folder or signature_files.BUILT_IN)
    signatures = [signature for signature in database.signatures if signature.id in wanted]
    problems = [line for signature in signatures for line in check_examples(signature, database)]
    examples = sum(len(s.matches) + len(s.near_misses) for s in signatures)
    rules = [rule for rule in database.rules if rule.name in wanted]
    problems += [line for rule in rules for line in check_rule(rule, database)]
    counted = f"{len(signatures)} signatures, " + (f"{len(rules)} cause rules, " if rules else "")
    _print([*problems, f"{counted}{examples + 2 * len(rules)} examples, {len(problems)} failed"])
    return int(bool(problems))


def _describe(signature: Signature, database: Database) -> Iterator[str]:
    yield f"{signature.id} ({signature.family or 'after-effect'}): {signature.title}\n"
    yield textwrap.fill(signature.meaning, 100)
    yield from _section("Conditions", signature.conditions)
    yield from _section("Ops", signature.ops)
    for number, cause in enumerate(signature.causes, start=1):
        yield f"\nCause {number} ({cause.id}): {cause.summary}"
        yield from (f"  clue   {database.clues[name].says}" for name in cause.clues)
        yield f"  check  {textwrap.indent(cause.check, ' ' * 9).lstrip()}"
        yield textwrap.fill(cause.fix, 100, initial_indent="  fix    ", subsequent_indent=" " * 9)
    yield from _section("Will not help", signature.wont_help)
    yield from _section("References", signature.references)
    yield from _section("Matches", signature.matches)
    yield from _section("Does not match", signature.near_misses)
    yield from _section(
        "Patterns", [p for p in (signature.condition_pattern, signature.message) if p]
    )


def _section(heading: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"\n{heading}"
        yield from (textwrap.indent(item.strip() or "(an empty condition)", "  ") for item in items)


def _print(texts: Iterable[str]) -> None:
    click.echo("\n".join(printable(line) for text in texts for line in text.split("\n")))
