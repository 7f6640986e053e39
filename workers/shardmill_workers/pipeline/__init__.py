"""The one path of every job: request, plan, tasks, commit, result."""
