"""Run the command as `python -m eyespot`."""

from eyespot.command import main

main()
