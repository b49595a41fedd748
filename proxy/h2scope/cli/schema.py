"""`h2scope schema`."""

import json

import click


def print_schema(subject: str) -> None:
    from h2scope import events
    from h2scope.config.schema import config_schema, rule_file_schema

    schemas = {"events": events.json_schema, "config": config_schema, "rules": rule_file_schema}
    click.echo(json.dumps(schemas[subject](), indent=1))


@click.command("schema", epilog="\b\nExample:\n  h2scope schema events > events.schema.json")
@click.argument("subject", type=click.Choice(["events", "config", "rules"]))
def command(subject: str) -> None:
    """Print the JSON Schema of events, config files or rule files."""
    print_schema(subject)
