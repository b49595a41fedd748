"""`h2scope completion`."""

import click
from click.shell_completion import get_completion_class


@click.command(
    "completion",
    epilog="""\b
Examples:
  eval "$(h2scope completion bash)"     in ~/.bashrc
  eval "$(h2scope completion zsh)"      in ~/.zshrc
  h2scope completion fish | source      in ~/.config/fish/config.fish""",
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete h2scope's commands and options."""
    completion = get_completion_class(shell)
    assert completion is not None
    click.echo(completion(ctx.find_root().command, {}, "h2scope", "_H2SCOPE_COMPLETE").source())
