"""Limits and usage through cgroups, on v2, v1 and hybrid hosts.

`layout` finds where this process may make cgroups. `group.Cgroup` is one run's cgroup in every
hierarchy, and hands each controller to `v1` or `v2`. Controllers go by their v2 names, plus
"cpuacct" for CPU time, which every v2 cgroup has.
"""
