"""The CPU runner: conversion to OpenVINO, graph passes and compilation."""
