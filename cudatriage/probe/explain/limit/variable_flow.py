"""Finds the statement or the caller that gave a variable its value. See `flow_search.py`."""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch.nn import Module

from ...context.job_objects import UNKNOWN, revived
from ...data.syntax import called_name
from ...history.constructions import constructions
from ...libraries.adapters import ARGUMENT_STORES
from . import outside_settings
from .flows import ANY, LOST, MUTATORS, Flow, Follower, Found, Goal, first_settled, named, only_one
from .scopes import (
    FUNCTIONS,
    CodeMoment,
    ancestors,
    binds,
    blocks_of,
    callee_of,
    calls_at,
    lacks,
    parent_of,
    running_scope,
    scope_of,
)


class VariableFlow:
    def __init__(self, search: Follower) -> None:
        self._search = search

    def class_attribute(self, kind: Any, goal: Goal) -> Flow | None:
        for body in filter(None, (scope_of(base, None) for base in kind.__mro__)):
            flows, is_over = self.stores(str(goal.path[0]), body, goal.past_first())
            if is_over:
                return only_one(flows)
        return None

    def variable(self, name: str, scope: CodeMoment, goal: Goal) -> Flow | None:
        flows, is_over = self.stores(name, scope, goal)
        if not is_over:
            arguments = scope.owner.args if isinstance(scope.owner, FUNCTIONS) else None
            if arguments and any(getattr(a, "arg", "") == name for a in ast.walk(arguments)):
                flows.append(self._parameter(name, scope, goal))
            elif outer := scope.outer():
                flows.append(self.variable(name, outer, goal))
        if isinstance(scope.owner, ast.Module):
            flows += self._global_stores(name, scope, goal)
            if not any(flows):  # such as a name that `exec` has set
                return outside_settings.from_outside(scope, goal.under(name))
        return only_one(flows)

    def _global_stores(self, name: str, scope: CodeMoment, goal: Goal) -> Iterator[Flow | None]:
        for node in ast.walk(scope.owner):
            if isinstance(node, ast.Global) and name in node.names:
                owner = next(each for each in ancestors(node) if isinstance(each, FUNCTIONS))
                yield from self.stores(
                    name, CodeMoment(scope.file, owner, None, scope.globals), goal
                )[0]

    def stores(self, name: str, scope: CodeMoment, goal: Goal) -> Found:
        """Follow each earlier statement of this code that may have been the last to set it."""
        body = getattr(scope.owner, "body", None)
        if scope.at is None:
            return (
                self._in_block(body, name, scope, goal) if isinstance(body, list) else ([], False)
            )
        flows: list[Flow | None] = []
        child = scope.at
        for outer in ancestors(scope.at):
            blocks = (getattr(outer, part, None) for part in ("body", "orelse", "finalbody"))
            for block in (each for each in blocks if isinstance(each, list) and child in each):
                found, is_over = self._in_block(block[: block.index(child)], name, scope, goal)
                flows += found
                if is_over:
                    return flows, True
                if isinstance(outer, ast.For) and binds(outer.target, name):
                    return [*flows, self._search.loop_variable(name, outer, scope, goal)], True
            if outer is scope.owner:
                break
            child = outer
        return flows, False

    def _in_block(self, block: list[ast.stmt], name: str, scope: CodeMoment, goal: Goal) -> Found:
        flows: list[Flow | None] = []
        for statement in reversed(block):
            if isinstance(statement, (ast.Raise, ast.Continue)) or (
                isinstance(statement, ast.Return) and scope.at is not None
            ):
                return [], True  # this block does not lead to the moment in question
            if _mentions(statement, name):
                found, is_over = self._in_statement(statement, name, scope, goal)
                flows += found
                if is_over:
                    return flows, True
        return flows, False

    def _in_statement(self, statement: Any, name: str, scope: CodeMoment, goal: Goal) -> Found:
        here = scope.moved_to(statement)
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            return self._imported(statement, name, here, goal)
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            kind = scope.globals.get(name) if getattr(statement, "name", "") == name else None
            is_class = issubclass(type(kind), type) and bool(goal.path)
            return ([self.class_attribute(kind, goal)], True) if is_class else ([], False)
        if hasattr(statement, "body"):
            blocks, one_runs = blocks_of(statement, here)
            found = [self._in_block(block, name, scope, goal) for block in blocks]
            flows = [flow for each, _ in found for flow in each]
            # A loop has run if it is the source of a setting with the right value.
            one_runs |= isinstance(statement, ast.For) and any(f and f.setting for f in flows)
            return flows, one_runs and all(is_over for _, is_over in found)
        for target in getattr(statement, "targets", [getattr(statement, "target", None)]):
            if found_here := self._assigned(target, statement, name, here, goal):
                return found_here
        call = getattr(statement, "value", None)
        if isinstance(call, ast.Call) and goal.keys:
            return self._changed_by(call, name, here, goal)
        return [], False

    def _assigned(
        self, target: Any, statement: Any, name: str, scope: CodeMoment, goal: Goal
    ) -> Found | None:
        value = getattr(statement, "value", None)
        if value is None or target is None:
            return None
        parts = list(enumerate(target.elts)) if hasattr(target, "elts") else [(None, target)]
        for position, part in parts:
            keys = _keys_under(part, name, scope)
            if keys is None or len(keys) > len(goal.path):
                continue
            if not all(a == b or ANY in (a, b) for a, b in zip(keys, goal.path)):
                continue
            rest = Goal(goal.value, goal.path[len(keys) :])
            if ANY in keys and isinstance(part.slice, ast.Name):  # copied over key by key
                names = {**scope.names, part.slice.id: goal.path[len(keys) - 1]}
                scope = dataclasses.replace(scope, names=names)
            if isinstance(statement, ast.AugAssign):
                value = ast.copy_location(ast.BinOp(target, statement.op, value), statement)
            flow = self._search.follow(
                value, scope, rest if position is None else rest.under(position)
            )
            flow = named(flow and flow.through(scope, statement), ast.unparse(part))
            if ANY in keys:
                return ([flow], True) if flow and flow.setting else None
            return [outside_settings.overwriting(flow, keys)], True
        return None

    def _changed_by(self, call: ast.Call, name: str, scope: CodeMoment, goal: Goal) -> Found:
        """What a call may have written into the variable's object."""
        if ARGUMENT_STORES.get(called_name(call)) == goal.path[0] and goal.keys[1:]:
            return [self.variable(goal.path[1], scope, Goal(goal.value, goal.path[2:]))], True
        receiver = getattr(call.func, "value", None)
        is_super = isinstance(receiver, ast.Call) and called_name(receiver) == "super"
        inner = scope_of(callee_of(call, scope), scope.moved_to(call))
        if inner is not None and isinstance(inner.owner, ast.FunctionDef):
            parameters = [each.arg for each in inner.owner.args.args]
            given = [receiver, *call.args] if _is_bound(call, scope, inner) else call.args
            pairs = [*zip(parameters, given), *((k.arg, k.value) for k in call.keywords)]
            for parameter, value in pairs:
                if getattr(value, "id", None) == name or (is_super and value is receiver):
                    names = {str(parameter): scope.peek(ast.Name(name))}
                    return self.stores(
                        str(parameter), dataclasses.replace(inner, names=names), goal
                    )
            return [], False
        changed = call.args[0] if called_name(call) == "setattr" else receiver
        if isinstance(changed, ast.Call) and changed.args:  # `vars(args).update(...)`
            changed = changed.args[0]
        keys = _keys_under(changed, name, scope)
        if keys is None or keys != goal.path[: len(keys)] or keys == goal.path:
            return [], False
        flow = self._merged_in(call, scope, Goal(goal.value, goal.path[len(keys) :]))
        return ([flow.through(scope, call)], True) if flow and flow.setting else ([], False)

    def _merged_in(self, call: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        """The value, if a call such as `update`, `append` or `merge_from_file` supplied it."""
        name = called_name(call)
        if name == "append" and call.args:
            return self._search.follow(call.args[0], scope, goal.past_first())
        if name == "setattr" and len(call.args) == 3:
            key = call.args[1]
            if isinstance(key, ast.Name) and _key_at(key, scope) is ANY:
                scope = dataclasses.replace(scope, names={**scope.names, key.id: goal.path[0]})
            elif scope.peek(key) != goal.path[0]:
                return None
            return self._search.follow(call.args[2], scope, goal.past_first())
        return self._search.library_result(call, scope, goal) if name.startswith(MUTATORS) else None

    def _imported(self, statement: Any, name: str, scope: CodeMoment, goal: Goal) -> Found:
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) not in (name, "*"):
                continue
            module, wanted = scope.globals.get(name), goal
            if isinstance(statement, ast.ImportFrom):
                relative = "." * statement.level + (statement.module or "")
                home = importlib.util.resolve_name(relative, scope.globals.get("__package__"))
                own = name if alias.name == "*" else alias.name
                module = sys.modules.get(f"{home}.{own}")
                if module is None:
                    module, wanted = sys.modules.get(home), goal.under(own)
                if alias.name == "*" and not hasattr(module, own):
                    continue
            inner = scope_of(module, None)
            if inner is None or not wanted.keys:
                # Such as absl's FLAGS.
                declared = scope.is_users and outside_settings.parsed(self._search, scope, goal)
                return [declared or outside_settings.from_outside(scope, goal)], True
            return [self.variable(wanted.path[0], inner, wanted.past_first())], True
        return [], False

    # Parameters

    def _parameter(self, name: str, scope: CodeMoment, goal: Goal) -> Flow | None:
        caller, arguments = scope.caller, scope.owner.args
        positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
        is_method = isinstance(parent_of(scope.owner), ast.ClassDef)
        if is_method and positional[:1] == [name] and name in ("self", "cls"):
            return self._own_object(name, scope, goal)
        calls = calls_at(caller, scope) if caller else []
        flow = (
            only_one(self._argument(name, call, scope, goal) for call in calls) if calls else LOST
        )
        is_border = scope.is_users != (caller is not None and caller.is_users)
        if (
            (flow is None or flow.setting is None)
            and scope.is_running
            and (is_border or not scope.is_users)
        ):
            return first_settled([self._past_library(name, scope, goal), flow])
        return flow

    def _argument(self, name: str, call: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        assert scope.caller is not None
        caller, arguments = scope.caller.moved_to(call), scope.owner.args
        positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
        skipped = int(_is_bound(call, caller, scope))
        if name in (getattr(arguments.kwarg, "arg", None), getattr(arguments.vararg, "arg", None)):
            key = goal.path[0] if goal.keys else None
            position = key + len(positional) - skipped if type(key) is int else None
            return self.given(call, caller, position, key, goal.past_first())
        position = positional.index(name) - skipped if name in positional else None
        flow = self.given(call, caller, position, name, goal)
        if flow is not None or _is_given(call, position, name):
            return flow
        defaults = {
            **dict(zip(positional[::-1], arguments.defaults[::-1])),
            **dict(zip((each.arg for each in arguments.kwonlyargs), arguments.kw_defaults)),
        }
        default, outer = defaults.get(name), scope.outer()
        flow = (
            self._search.follow(default, outer.moved_to(scope.owner), goal)
            if default and outer
            else None
        )
        return named(flow, name)

    def given(
        self, call: ast.Call, scope: CodeMoment, position: int | None, name: Any, goal: Goal
    ) -> Flow | None:
        """The argument of a call that has this position or this keyword."""
        for keyword in call.keywords:
            if keyword.arg == name:
                return named(self._search.follow(keyword.value, scope, goal), name)
        spread = [(each.value, name) for each in call.keywords if each.arg is None]
        for at, value in enumerate(call.args if position is not None else ()):
            if isinstance(value, ast.Starred):
                spread.insert(0, (value.value, (position or 0) - at))
                break
            if at == position:
                return named(self._search.follow(value, scope, goal), name)
        possible = (each for each in spread if not lacks(scope.peek(each[0]), each[1]))
        return first_settled(
            self._search.follow(value, scope, goal.under(key)) for value, key in possible
        )

    def _past_library(self, name: str, scope: CodeMoment, goal: Goal) -> Flow | None:
        """Pass over library code that hands a setting on by name, as a registry does.

        The value is an argument of the user's call into the library, or the library read it from
        the command line or a config file.
        """
        goal = goal if goal.keys else goal.under(name)
        user = next((each for each in scope.callers() if each.is_users), None)
        if user is not None and user is scope.caller:
            return None  # the call was read directly
        for call in calls_at(user, None) if user else ():
            assert user is not None
            for each in outside_settings.spellings(goal):
                flow = self._search.library_result(call, user, each)
                if flow and flow.setting:
                    return flow.through(user, call)
        outside = (outside_settings.typed(scope, goal), outside_settings.in_file(goal))
        kind = type(revived(scope.names.get(name)))
        own = self.class_attribute(kind, goal) if scope.is_users else None
        return first_settled([*outside, outside_settings.parsed(self._search, scope, goal), own])

    def _own_object(self, name: str, scope: CodeMoment, goal: Goal) -> Flow | None:
        """An attribute of `self`, which this method has not set."""
        instance = revived(scope.names.get(name, UNKNOWN))
        flow = None
        for caller in scope.callers():
            holder = _holder_of(instance, caller, is_direct=caller is scope.caller)
            if isinstance(holder, ast.Call) and isinstance(caller.owner, FUNCTIONS):  # `super()`
                return self.variable(caller.owner.args.args[0].arg, caller, goal)
            if holder is not None and (caller.is_users or caller is scope.caller):
                flow = self._search.follow(holder, caller, goal)
                break
        if (flow and flow.setting) or instance is UNKNOWN or not goal.keys:
            return flow or LOST
        is_built = scope.owner.name != "__init__" and issubclass(type(instance), Module)
        built = running_scope(constructions.building(instance) or []) if is_built else None
        if built is not None:
            flows, _ = self.stores("self", built.moved_to(None), goal)
            flow = first_settled([only_one(flows), flow])
        return first_settled([flow, self.class_attribute(type(instance), goal)]) or LOST


def _mentions(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, (ast.Import, ast.ImportFrom, *FUNCTIONS, ast.ClassDef)):
        return True
    return binds(statement, name) or binds(statement, "super") or hasattr(statement, "body")


def _keys_under(target: Any, name: str, scope: CodeMoment) -> tuple[Any, ...] | None:
    """("model", "kinds"), for the target `config["model"].kinds` and the name "config"."""
    if not isinstance(target, (ast.Attribute, ast.Subscript)):
        return () if getattr(target, "id", None) == name else None
    keys = _keys_under(target.value, name, scope)
    key = target.attr if isinstance(target, ast.Attribute) else _key_at(target.slice, scope)
    return keys if keys is None or key == "__dict__" else (*keys, key)


def _key_at(node: ast.expr, scope: CodeMoment) -> Any:
    """The key that a statement stores under. One that a loop varies can be any."""
    loops = (each for each in ancestors(node) if isinstance(each, ast.For))
    is_varied = any(binds(loop.target, getattr(node, "id", "")) for loop in loops)
    key = scope.peek(node)
    return key if type(key) in (int, str) and not is_varied else ANY


def _is_bound(call: ast.Call, caller: CodeMoment, callee: CodeMoment) -> bool:
    """Whether the call supplies the callee's first parameter without writing it out."""
    decorators = {getattr(each, "id", "") for each in getattr(callee.owner, "decorator_list", ())}
    if not isinstance(parent_of(callee.owner), ast.ClassDef) or "staticmethod" in decorators:
        return False
    if isinstance(call.func, ast.Attribute) and not inspect.isclass(caller.peek(call.func.value)):
        return True
    return type(caller.peek(call.func)) is not FunctionType


def _is_given(call: ast.Call, position: int | None, name: str) -> bool:
    plain = [each for each in call.args if not isinstance(each, ast.Starred)]
    is_placed = position is not None and position < len(plain)
    return is_placed or any(keyword.arg == name for keyword in call.keywords)


def _holder_of(instance: Any, caller: CodeMoment, is_direct: bool) -> ast.expr | None:
    """The expression for this object in what the caller is running."""
    for node in calls_at(caller, None) or filter(None, [caller.at]):
        function = getattr(node, "func", node)
        receiver = getattr(function, "value", None)
        is_method = receiver is not None and not inspect.ismodule(caller.peek(receiver))
        if is_direct and is_method and (instance is UNKNOWN or isinstance(receiver, ast.Call)):
            return receiver
        for each in filter(None, (function, receiver, *getattr(node, "args", ()))):
            if instance is not UNKNOWN and caller.peek(each) is instance:
                return each
    return None
