"""`python -m gqa_convert`, which is how launchers such as torchrun start it."""

from gqa_convert.cli.app import main

main()
