"""Run folders and what is made from them: displays, reports, comparisons and exports."""
