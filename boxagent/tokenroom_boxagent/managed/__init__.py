"""Runs the engines that the box starts itself, one for each card.

A load goes through `loader`. `card_assignment` picks its card, `launch_preparer` fetches its files
and has `launch_planner` work out a `launch`, and `running_engines` starts a `supervisor` for it.
A speech model runs on whisper-server instead of llama-server, and `whisper_launch` prepares it.
"""
