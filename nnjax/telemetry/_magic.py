"""`%load_ext nnjax.telemetry`, and then `%%nnjax_check` at the top of a notebook's cell."""

from typing import Any

from nnjax.telemetry.scopes import check


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this. The magic takes `--nans`, and `--own PACKAGE`."""
    from IPython.core import magic_arguments
    from IPython.display import display

    @magic_arguments.magic_arguments()
    @magic_arguments.argument("--nans", action="store_true", help="Find the first NaN.")
    @magic_arguments.argument("--own", action="append", default=[], help="A package of yours.")
    def nnjax_check(line: str, cell: str) -> None:
        """Run the cell, and show what is worth mending in it."""
        options = magic_arguments.parse_argstring(nnjax_check, line)
        # A blank line stands for the magic's own, so that lines have the numbers that are shown.
        code = shell.transform_cell(cell)
        code = "\n" * (1 + len(cell.splitlines()) - len(code.splitlines())) + code
        name = shell.compile.cache(code, shell.execution_count - 1, raw_code=code)
        with check(nans=options.nans, own=options.own) as diagnosis:
            try:
                exec(shell.compile(code, name, "exec"), shell.user_global_ns, shell.user_ns)
            finally:
                display(diagnosis)

    shell.register_magic_function(nnjax_check, "cell")
