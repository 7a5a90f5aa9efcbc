"""A Griffe extension that chooses what the site's reference says of a class's members."""

from __future__ import annotations

from typing import Any

import griffe


class Members(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """The comment after a declared field, as in a dataclass, becomes its docstring."""
        if attr.docstring is None and attr.annotation is not None:
            comment = attr.source.partition("\n")[0].partition("  # ")[2]
            if comment and not comment.startswith(("type:", "noqa")):
                attr.docstring = griffe.Docstring(comment, parent=attr)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Leave out what would be a bare name: plain assignments and special methods."""
        for name, member in list(cls.members.items()):
            if member.is_alias or member.docstring is not None or name == "__init__":
                continue
            assigned = isinstance(member, griffe.Attribute) and member.annotation is None
            if assigned or member.is_special:
                cls.del_member(name)
