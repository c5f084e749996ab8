"""Checks that users run on their own machine: is it right, and is it fast?"""
