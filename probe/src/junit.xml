<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="reachgate probes" tests="{{ probes|length }}" errors="0"
  {%- for status, name in [("failed", "failures"), ("skipped", "skipped")] %} {{ name }}="{{ probes|selectattr("status", "eq", status)|list|length }}"{% endfor %}>
{%- for probe in probes %}
    <testcase classname="reachgate.probe.{{ probe.owner or probe.type }}" name="{{ probe.name }}" time="{{ ((probe.timings.total or 0) / 1000)|round(3) }}">
  {%- if probe.status == "failed" %}
      <failure type="{{ probe.phase }}" message="{{ probe.message }}">{{ probe.details|join("\n") }}</failure>
  {%- elif probe.status == "skipped" %}
      <skipped message="{{ probe.message }}"/>
  {%- endif %}
  {%- if probe.warnings %}
      <system-err>{{ probe.warnings|join("\n") }}</system-err>
  {%- endif %}
    </testcase>
{%- endfor %}
  </testsuite>
</testsuites>
